"""Build synthetic model output in Unlimited-OCR's markup from text layers."""

from longread.validation.reading_order import sort_by_reading_order
from longread_backends.layout.blocks import Block
from longread_backends.layout.paragraphs import PageLayout
from longread_backends.models.unlimited_ocr.grammar import GRID_SIZE


def build_output_from_text_layers(text_layers):
    """Return model output with a text block per paragraph of `text_layers`, and page markers for several pages."""
    page_marker = "<PAGE>" if len(text_layers) > 1 else ""
    page_outputs = []
    for text_layer in text_layers:
        blocks = sort_by_reading_order([*_find_paragraphs(text_layer)])
        page_outputs.append(page_marker + "\n".join(map(_format_block, blocks)))
    return "\n".join(page_outputs)


def _find_paragraphs(text_layer):
    layout = PageLayout(text_layer)
    start_index = 0
    while start_index < len(layout.lines):
        end_index, box, _ = layout.get_paragraph(start_index)
        yield Block("text", box, " ".join(line.text.strip() for line in layout.lines[start_index:end_index]))
        start_index = end_index


def _format_block(block):
    coordinates = [min(GRID_SIZE, max(0, round(GRID_SIZE * edge))) for edge in block.box]
    return f"<|det|>text {coordinates}<|/det|>{block.text}"
