"""The result types. Their field names are the keys of the JSON format."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from longread_backends.layout.blocks import Block

type PageStatus = Literal["ok", "blank", "suspect", "failed"]


@dataclass(frozen=True)
class Page:
    number: int
    width: float  # points for a PDF and pixels for an image, as are the boxes; 0 if the page could not be opened
    height: float
    status: PageStatus
    reason: str | None = None
    checked: tuple[str, ...] = ()
    confidence: float | None = None
    markdown: str = ""
    blocks: tuple[Block, ...] = ()
    rotation: int = 0  # of the content, in degrees clockwise


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    forward_passes: int = 0
    peak_kv_tokens: int = 0
    reread_pages: int = 0  # read again alone, since their part of a page group's output was wrong
    seconds: float = 0
    repair_requests: int = 0

    def __add__(self, other: Self) -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.forward_passes + other.forward_passes,
            max(self.peak_kv_tokens, other.peak_kv_tokens),
            self.reread_pages + other.reread_pages,
            max(self.seconds, other.seconds),  # page groups run concurrently, timed from the document's start
            self.repair_requests + other.repair_requests,
        )

    def add_sequential_usage(self, later_usage: Self) -> "Usage":
        """Return the sum with the usage of a later run on the same document. Unlike `+`, it adds the durations."""
        return replace(self + later_usage, seconds=round(self.seconds + later_usage.seconds, 3))


@dataclass(frozen=True)
class Document:
    model: str
    markdown: str
    pages: tuple[Page, ...]
    usage: Usage
