"""KOSMOS-2.5's output markup, which the draft proposer uses to predict output from a text layer."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from longread_backends.layout.geometry import Size
from longread_backends.layout.paragraphs import BlockRole
from longread_backends.models.kosmos.image_processor import KosmosImageProcessor
from longread_backends.models.plain_markup import PlainMarkup
from longread_backends.protocol.markup import BlockHeader, OutputMarkup

_LINE_LABEL = "bbox"
HEADER_PATTERN = re.compile(r"<(bbox)><x_(\d{1,4})><y_(\d{1,4})><x_(\d{1,4})><y_(\d{1,4})></bbox>")
_PARTIAL_HEADER_PATTERN = re.compile(r"<bbox>((?:<[xy]_\d{1,4}>){0,4})\Z")
_MAX_PARTIAL_HEADER_CHARACTERS = 48
_NON_TEXT_PATTERN = r"</?\w+>|[*#|\\]"  # Tags and Markdown syntax.


class KosmosMarkup(PlainMarkup):
    """Markup with one `<bbox>` header per line. Coordinates are pixels of the resized image, so need `image_size`."""

    header_pattern = HEADER_PATTERN
    one_block_per_line = True
    labels_by_role: Mapping[BlockRole, str] = MappingProxyType({"text": _LINE_LABEL})

    def __init__(self, image_processor: KosmosImageProcessor, image_size: Size | None = None) -> None:
        super().__init__(_NON_TEXT_PATTERN, " ")
        self._image_processor = image_processor
        self.grid_size = image_processor.get_resized_size(*image_size or (1, 1))

    def with_image_size(self, image_size: Size | None) -> OutputMarkup:
        return KosmosMarkup(self._image_processor, image_size)

    def find_partial_header(self, text: str) -> BlockHeader | None:
        match = _PARTIAL_HEADER_PATTERN.search(text, max(0, len(text) - _MAX_PARTIAL_HEADER_CHARACTERS))
        if match is None:
            return None
        return BlockHeader(_LINE_LABEL, tuple(map(int, re.findall(r"\d+", match[1]))), *match.span())

    def format_header(self, label: str, coordinates: Sequence[int]) -> list[str]:
        left, top, right, bottom = coordinates
        return ["<bbox>", f"<x_{left}>", "", f"<y_{top}>", "", f"<x_{right}>", "", f"<y_{bottom}>", "</bbox>"]

    def get_block_terminator(self, label: str) -> str:
        return "\n"

    def format_separator(self, previous_labels: Sequence[str], next_label: str | None) -> str:
        terminator = "\n" if previous_labels else ""
        return terminator if next_label else terminator + "</s>"
