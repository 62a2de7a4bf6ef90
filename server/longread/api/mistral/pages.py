"""Convert result pages to Mistral's OCR page objects. PDF points are reported as pixels at 72 dpi."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from longread.api.mistral.request import MistralOcrRequest
from longread.common.result import Page
from longread.exporters import markdown_escaping
from longread.exporters.block_merging import merge_continued_blocks
from longread.exporters.json import JsonObject
from longread.exporters.markdown import render_html_table, render_pipe_table, to_markdown
from longread_backends.layout.blocks import NON_BODY_BLOCK_TYPES, Block
from longread_backends.layout.geometry import BoundingBox

# Block types that are not listed have the same name in Mistral's format.
_MISTRAL_BLOCK_TYPES = {
    "heading": "title",
    "list_item": "list",
    "checkbox": "list",
    "formula": "equation",
    "margin": "aside_text",
    "footnote": "text",
    "figure": "text",  # A figure that is not extracted as an image has only its text labels.
}
_COORDINATE_KEYS = "top_left_x", "top_left_y", "bottom_right_x", "bottom_right_y"


class MistralPageSerializer:
    """Serializes the pages of one document, in order. Image and table IDs are numbered across the whole document."""

    def __init__(self, request: MistralOcrRequest) -> None:
        self._request = request
        self._images: list[JsonObject] = []
        self._tables: list[JsonObject] = []

    def serialize_page(self, page: Page) -> JsonObject:
        """Return Mistral's object for `page`, with Longread's `status` and `reason` added."""
        request = self._request
        blocks = merge_continued_blocks(page.blocks)
        first_image_index = len(self._images)
        first_table_index = len(self._tables)
        is_extracted = {"header": request.extract_header, "footer": request.extract_footer}
        block_objects = [self._serialize_block(block) for block in blocks]
        body_blocks = [
            (block, block_object)
            for block, block_object in zip(blocks, block_objects, strict=True)
            if not is_extracted.get(block.type)
        ]
        nonempty_block_objects = [block_object for block_object in block_objects if block_object["content"]]
        return {
            "index": page.number - 1,
            "markdown": _format_failure_notice(page) if page.status == "failed" else _render_markdown(body_blocks),
            "images": self._images[first_image_index:],
            "tables": self._tables[first_table_index:],
            "dimensions": {"dpi": 72, "width": round(page.width), "height": round(page.height)} if page.width else None,
            "header": _join_block_text(blocks, "header") if request.extract_header else None,
            "footer": _join_block_text(blocks, "footer") if request.extract_footer else None,
            "blocks": nonempty_block_objects if request.include_blocks else None,
            "confidence_scores": _compute_confidence_scores(page) if request.confidence_scores_granularity else None,
            "status": page.status,
            "reason": page.reason,
        }

    def _serialize_block(self, block: Block) -> JsonObject:
        """Return Mistral's object for `block`, and append an extracted figure or table to `_images` or `_tables`."""
        box = block.box or BoundingBox(0, 0, 0, 0)
        coordinates: JsonObject = dict(zip(_COORDINATE_KEYS, map(round, box), strict=True))
        block_type = _MISTRAL_BLOCK_TYPES.get(block.type, block.type)
        block_object = coordinates | {"type": block_type, "content": to_markdown([_to_body_block(block)])}
        if self._request.confidence_scores_granularity == "block" and block.text:
            block_object["confidence_scores"] = {"average_content_confidence_score": block.confidence}
        if block.type == "figure" and self._should_extract_image(box):
            extension = "png" if (block.image or "").startswith("data:image/png") else "jpeg"
            image_id = f"img-{len(self._images)}.{extension}"
            self._images.append({"id": image_id, **coordinates, "image_base64": block.image})
            content = f"![{image_id}]({image_id})\n\n{block_object['content']}".rstrip()
            return block_object | {"type": "image", "image_id": image_id, "content": content}
        table_format = self._request.table_format
        if block.cells and table_format:
            table_id = f"tbl-{len(self._tables)}.{'html' if table_format == 'html' else 'md'}"
            render_table = render_html_table if table_format == "html" else render_pipe_table
            content = render_table(block.cells)
            self._tables.append({"id": table_id, "content": content, "format": table_format})
            return block_object | {"table_id": table_id, "content": content}
        return block_object

    def _should_extract_image(self, box: BoundingBox) -> bool:
        """Return whether a figure at `box` is within the request's `image_limit` and meets its `image_min_size`."""
        image_limit = self._request.image_limit
        shorter_side = min(box.right - box.left, box.bottom - box.top)
        return (image_limit is None or len(self._images) < image_limit) and shorter_side >= self._request.image_min_size


def _to_body_block(block: Block) -> Block:
    """Return `block` with a body type and no image: Mistral's Markdown has headers and footers, and links images."""
    return replace(block, type="text" if block.type in NON_BODY_BLOCK_TYPES else block.type, image=None)


def _render_markdown(body_blocks: Sequence[tuple[Block, JsonObject]]) -> str:
    """Render pairs of a block and its Mistral object as Markdown, with a link for each extracted image or table."""
    parts: list[str] = []
    for is_linked, group in groupby(body_blocks, lambda pair: "image_id" in pair[1] or "table_id" in pair[1]):
        if is_linked:
            parts += (_render_link(block_object) for _, block_object in group)
        else:
            parts.append(to_markdown([_to_body_block(block) for block, _ in group]))
    return "\n\n".join(filter(None, parts))


def _render_link(block_object: JsonObject) -> str:
    """Return the Markdown that refers to an extracted table or image. An image's content already has its link."""
    if "table_id" in block_object:
        return f"[{block_object['table_id']}]({block_object['table_id']})"
    content: str = block_object["content"]
    return content


def _format_failure_notice(page: Page) -> str:
    """Return the Markdown of a failed `page`, which a client that ignores `status` would otherwise take for blank."""
    return markdown_escaping.escape_paragraph(f"Page {page.number} could not be read: {page.reason}")


def _join_block_text(blocks: Sequence[Block], block_type: str) -> str | None:
    """Return the text of the `blocks` of `block_type`, joined by newlines, or None if there is none."""
    return "\n".join(block.text for block in blocks if block.type == block_type) or None


def _compute_confidence_scores(page: Page) -> JsonObject | None:
    """Return the confidence of `page` and the minimum over the page and its blocks, or None if it has none."""
    if page.confidence is None:
        return None
    block_confidences = [block.confidence for block in page.blocks if block.confidence is not None]
    min_confidence = min([page.confidence, *block_confidences])
    return {"average_page_confidence_score": page.confidence, "minimum_page_confidence_score": min_confidence}
