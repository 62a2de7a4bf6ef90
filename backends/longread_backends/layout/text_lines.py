"""The lines and spans of a page's text layer."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from longread_backends.layout.geometry import BoundingBox

_MIN_VERTICAL_ASPECT_RATIO = 3  # height over width
_MIN_VERTICAL_CHARACTER_COUNT = 4  # A shorter horizontal line can be tall and narrow too.
_MIN_SAME_ROW_OVERLAP_RATIO = 0.3  # of the smaller line height


class TextSpan(NamedTuple):
    """A range of text in one font and style."""

    text: str
    script: Literal["", "_", "^"] = ""  # "_" for a subscript, "^" for a superscript
    is_bold: bool = False


class TextLine(NamedTuple):
    """One line of a text layer. Its box is in fractions of the page."""

    spans: tuple[TextSpan, ...]
    box: BoundingBox  # from cap height to the bottom of the descenders
    is_hidden: bool = False  # drawn invisibly or under an image, as the OCR text of a scan is

    @property
    def text(self) -> str:
        return self.spans[0].text if len(self.spans) == 1 else "".join(span.text for span in self.spans)


type TextLayer = tuple[TextLine, ...]  # the lines of one page, in content stream order


def to_plain_text(lines: Iterable[TextLine]) -> str:
    """Return the text of `lines`, separated by newlines."""
    return "\n".join(line.text for line in lines)


def get_line_height(line: TextLine) -> float:
    return line.box.bottom - line.box.top


def compute_enclosing_box(lines: Iterable[TextLine]) -> BoundingBox:
    """Return the smallest box that contains all `lines`. Raise ValueError if there are none."""
    return BoundingBox.enclosing_bbox(line.box for line in lines)


def is_vertical_line(line: TextLine) -> bool:
    """Return whether `line` has several characters and a box that is much taller than it is wide."""
    is_tall = get_line_height(line) > _MIN_VERTICAL_ASPECT_RATIO * (line.box.right - line.box.left)
    return is_tall and len(line.text) >= _MIN_VERTICAL_CHARACTER_COUNT


def is_on_same_row(line: TextLine, other: TextLine) -> bool:
    """Return whether two lines overlap vertically by more than `_MIN_SAME_ROW_OVERLAP_RATIO` of the smaller height."""
    overlap = min(line.box.bottom, other.box.bottom) - max(line.box.top, other.box.top)
    return overlap > _MIN_SAME_ROW_OVERLAP_RATIO * min(get_line_height(line), get_line_height(other))
