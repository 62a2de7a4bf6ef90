"""Render a document as plain text, with headers and footers, and a form feed between pages."""

from longread.common.result import Document
from longread.exporters.block_merging import merge_continued_blocks
from longread_backends.layout.blocks import Block


def to_text(document: Document) -> str:
    pages = (
        "\n\n".join(_render_block(block) for block in merge_continued_blocks(page.blocks) if block.text) + "\n"
        for page in document.pages
    )
    return "\f".join(pages)


def _render_block(block: Block) -> str:
    if block.type == "list_item":
        return f"{block.marker or '-'} {block.text}"
    if block.type == "checkbox":
        return f"[{'x' if block.selected else ' '}] {block.text}"
    return block.text
