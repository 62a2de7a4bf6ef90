"""The output markup of models that generate text without block headers."""

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from longread_backends.layout.paragraphs import BlockRole
from longread_backends.layout.text_lines import TextLine
from longread_backends.protocol.markup import BlockHeader, OutputMarkup


class PlainMarkup(OutputMarkup):
    """Markup with no headers, terminators or separators.

    `non_text_pattern` is a regular expression for output that is not page text. `line_separator` is the string that
    the model generates between the lines of a block.
    """

    grid_size = 1, 1
    labels_by_role: Mapping[BlockRole, str] = MappingProxyType({"text": ""})

    def __init__(self, non_text_pattern: str, line_separator: str) -> None:
        self.ignored_text_pattern = re.compile(non_text_pattern)
        self._line_separator = line_separator

    def find_partial_header(self, text: str) -> BlockHeader | None:
        return None

    def strip_markup(self, text: str) -> str:
        return self.ignored_text_pattern.sub(" ", text)

    def format_header(self, label: str, coordinates: Sequence[int]) -> list[str]:
        return []

    def format_body(self, label: str, lines: Sequence[TextLine], output_text: str) -> str:
        return self._line_separator.join(" ".join(line.text.split()) for line in lines)

    def get_block_terminator(self, label: str) -> str:
        return ""

    def format_separator(self, previous_labels: Sequence[str], next_label: str | None) -> str:
        return ""
