"""The description of a model's output format that the draft proposer and the repetition checks use.

An output is a sequence of blocks. Each has a header, which gives its label and bounding box, followed by a body.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

from longread_backends.layout.geometry import Size
from longread_backends.layout.paragraphs import BlockRole
from longread_backends.layout.text_lines import TextLine

_MAX_HEADER_LENGTH = 80  # characters


class BlockHeader(NamedTuple):
    """The label and coordinates that open a block. `start` and `end` are character offsets in the output text."""

    label: str
    coordinates: tuple[int, ...]  # left, top, right, bottom in `grid_size` units; fewer in a partial header
    start: int
    end: int


class PageBreak(NamedTuple):
    """The marker that opens each page of a multi-page output."""

    text: str
    pattern: re.Pattern[str]  # Matches `text` only where it is markup and not part of the page's content.


class OutputMarkup(Protocol):
    """Parses the block headers in one model family's output, and formats text as that family would generate it."""

    page_break: PageBreak | None = None
    header_pattern: re.Pattern[str] | None = None  # Its groups are the label and the four coordinates.
    labels_by_role: Mapping[BlockRole, str]  # must contain "text", whose label is the default
    roles_by_label: Mapping[str, BlockRole] = MappingProxyType({})  # The default role is "text".
    grid_size: Size  # the coordinates of the page's right and bottom edges
    one_block_per_line: bool = False  # whether the model generates a block for each line of the page
    table_tags: frozenset[str] = frozenset()  # the texts of tokens that occur only in tables
    ignored_text_pattern: re.Pattern[str]  # Matches the parts of a body that do not appear on the page.

    def with_image_size(self, image_size: Size | None) -> "OutputMarkup":
        """Return the markup for an input image of `image_size` pixels. By default it does not depend on the size."""
        return self

    def find_headers(self, text: str, start: int) -> Iterator[BlockHeader]:
        """Yield the complete headers in `text` from character offset `start` on."""
        if self.header_pattern:
            for match in self.header_pattern.finditer(text, start):
                yield BlockHeader(match[1], tuple(map(int, match.groups()[1:])), *match.span())

    def find_partial_header(self, text: str) -> BlockHeader | None:
        """Return the incomplete header at the end of `text`, or None if `text` does not end inside a header."""

    def strip_markup(self, text: str) -> str:
        """Return `text` with each header and tag replaced by a space."""

    def get_label(self, role: BlockRole) -> str:
        """Return the label that the model is expected to generate for a block with `role`."""
        return self.labels_by_role.get(role, self.labels_by_role["text"])

    def get_role(self, label: str) -> BlockRole:
        """Return the role of a block with `label`, or "text" if the label is unknown."""
        return self.roles_by_label.get(label, "text")

    def format_header(self, label: str, coordinates: Sequence[int]) -> list[str]:
        """Return a header's text as nine segments, of which those at odd indices are the four `coordinates`."""

    def format_body(self, label: str, lines: Sequence[TextLine], output_text: str) -> str:
        """Format `lines` as the body of a `label` block, following the conventions of the `output_text` so far."""

    def get_block_terminator(self, label: str) -> str:
        """Return the text that ends a block with `label`."""

    def format_separator(self, previous_labels: Sequence[str], next_label: str | None) -> str:
        """Return the markup from the end of the last body to the header of a `next_label` block.

        `previous_labels` is empty at the start of the output, and `next_label` is None at its end.
        """


def normalize_coordinates(markup: OutputMarkup, coordinates: Sequence[int]) -> list[float]:
    """Convert up to four header `coordinates` from units of `markup.grid_size` to fractions of the page."""
    return [coordinate / extent for coordinate, extent in zip(coordinates, markup.grid_size * 2, strict=False)]


def find_trailing_header(markup: OutputMarkup, text: str) -> BlockHeader | None:
    """Return the complete header that ends exactly at the end of `text`, or None."""
    if not text.endswith(">"):
        return None
    headers = markup.find_headers(text, max(0, len(text) - _MAX_HEADER_LENGTH))
    return next((header for header in headers if header.end == len(text)), None)
