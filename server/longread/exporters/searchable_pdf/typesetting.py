"""Typeset a block's lines as invisible text. Points are complex numbers, on the page as a viewer shows it."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from bidi import get_display

from longread.exporters.glyph_widths import estimate_glyph_width
from longread.exporters.searchable_pdf.font import FONT_DESCENT, GlyphlessFont
from longread_backends.layout.blocks import RasterTextLine
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.words import RIGHT_TO_LEFT_PATTERN

_MAX_FONT_SIZE_LINE_HEIGHTS = 1.45  # a line with no descenders is lower than an em


class TypesetLine(NamedTuple):
    text: str
    visual_order_text: str  # from left to right; viewers restore the logical order
    box: BoundingBox
    start_point: complex  # the middle of the line's left edge
    length_vector: complex
    font_size: float

    def to_pdf_operators(self, font: GlyphlessFont) -> str:
        """Return the text operators that show this line in `font`, scaled horizontally to its length."""
        direction = self.length_vector / abs(self.length_vector)
        scale = abs(self.length_vector) / sum(map(estimate_glyph_width, self.visual_order_text)) / self.font_size
        origin = self.start_point + (0.5 - FONT_DESCENT) * self.font_size * 1j * direction
        matrix = direction.real, direction.imag, direction.imag, -direction.real, origin.real, origin.imag
        matrix_operands = " ".join(f"{value:.4f}" for value in matrix)
        codes = font.encode_text(self.visual_order_text + " ")
        return f"/{font.resource_name} {self.font_size:.2f} Tf {100 * scale:.2f} Tz {matrix_operands} Tm {codes} Tj\n"


def typeset_lines(lines: Sequence[RasterTextLine], scale_factors: tuple[float, float]) -> list[TypesetLine]:
    """Return the nonempty `lines` of one block, positioned in PDF points by the x and y `scale_factors`.

    All get the median font size, since viewers do not take lines of different sizes for one paragraph.
    """
    typeset = []
    for line in lines:
        corners = [complex(x * scale_factors[0], y * scale_factors[1]) for x, y in line.corners]
        top_left, top_right, _, bottom_left = corners
        length_vector = top_right - top_left
        height = abs(bottom_left - top_left)
        visual_text = str(get_display(line.text)) if RIGHT_TO_LEFT_PATTERN.search(line.text) else line.text
        if length_vector and height and visual_text:
            fitted_size = abs(length_vector) / (sum(map(estimate_glyph_width, visual_text)) or 1)
            font_size = min(max(fitted_size, height), _MAX_FONT_SIZE_LINE_HEIGHTS * height)
            box = BoundingBox.enclosing_bbox(BoundingBox(*(corner.real, corner.imag) * 2) for corner in corners)
            start_point = (top_left + bottom_left) / 2
            typeset.append(TypesetLine(line.text, visual_text, box, start_point, length_vector, font_size))
    median_size = median([line.font_size for line in typeset] or [0])
    return [line._replace(font_size=median_size) for line in typeset]
