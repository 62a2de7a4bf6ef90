"""Parse Unlimited-OCR's output text for one page into blocks.

A block is the header `<|det|>label [left, top, right, bottom]<|/det|>` followed by content of one or more lines. The
parser accepts the known malformed headers: a missing opening tag, full-width commas, and truncation. Tags that are part
of the page's own text, bare or quoted, are kept as text.

Like upstream's parser, it also accepts `<|ref|>label<|/ref|><|det|>[[left, top, right, bottom], ...]<|/det|>`,
whitespace inside a header, and labels with uppercase letters, digits or hyphens.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from longread_backends.layout.blocks import (
    LIST_MARKER_PATTERN,
    Block,
    BlockType,
    build_table_block,
    extract_list_marker,
    infer_heading_level,
)
from longread_backends.layout.geometry import BoundingBox
from longread_backends.models.unlimited_ocr import html_table

GRID_SIZE = 999  # The output coordinate of the page's right and bottom edges.

# Any other label is parsed as text. A `list` block has only a box, which encloses its items.
BLOCK_TYPES_BY_LABEL: Mapping[str, BlockType] = {
    **dict.fromkeys(("text", "ref_text", "aside_text", "list"), "text"),
    **dict.fromkeys(("title", "sub_title"), "heading"),
    "table": "table",
    "equation": "formula",
    **dict.fromkeys(("algorithm", "code"), "code"),
    **dict.fromkeys(("image", "chart"), "figure"),
    **dict.fromkeys(("image_caption", "table_caption"), "caption"),
    "header": "header",
    **dict.fromkeys(("page_number", "footer"), "footer"),
    **dict.fromkeys(("page_footnote", "image_footnote", "table_footnote"), "footnote"),
}
_BLOCK_TYPES_KEPT_WHEN_EMPTY = ("table", "figure", "code", "formula")

LABEL_PATTERN = r"[A-Za-z_][A-Za-z0-9_-]{0,39}"
_KNOWN_LABEL = "|".join(label.replace("_", "[_-]") for label in BLOCK_TYPES_BY_LABEL)
_WHITESPACE = r"\s{0,8}"
_REF = r"<\|ref\|>((?:(?!<\|)[\s\S]){0,2000})"  # Captures a label or a grounded line of text.
_BOXES = r"\[[-\d,，\s.\[\]]{0,2000}"  # Matches one box or a list of boxes.
_UNCLOSED_BOX = r"\[[-\d,， .]{0,60}"
_PARTIAL_BOXES = rf"\[(?=\[)(?:{_UNCLOSED_BOX}\],?\ ?)*(?:\]|{_UNCLOSED_BOX})?|{_UNCLOSED_BOX}\]?"
_UNQUOTED = r"""(?<!`)(?<!\ ['"“])"""
_LINE_START = r"(?<![^\n])"
_HEADER_PATTERN = re.compile(  # Each alternative has two groups: the label and the coordinates.
    rf"""{_UNQUOTED}<\|det\|>{_WHITESPACE}({LABEL_PATTERN}){_WHITESPACE}({_BOXES})<\|/det\|>
       | {_UNQUOTED}{_REF}<\|/ref\|>{_WHITESPACE}<\|det\|>{_WHITESPACE}({_BOXES})<\|/det\|>
       # The closing tag is missing, and possibly some coordinates.
       | {_LINE_START}<\|det\|>\ ?({LABEL_PATTERN})\ ?({_PARTIAL_BOXES})
       | {_LINE_START}{_REF}<\|/ref\|><\|det\|>({_PARTIAL_BOXES})
       # The box is missing.
       | {_LINE_START}<\|det\|>\ ?([a-z_-]{{0,40}})\ ?()(?:<\|/det\|>|(?=\n)|\Z)
       | {_LINE_START}{_REF}(?:<\|/ref\|>(?:<\|det\|>)?)?()\Z
       # The opening tag is missing.
       | (?<!<\|det\|>)(?<!<\|ref\|>)(?<!sub[_-])({_KNOWN_LABEL})(?:\ |<\|/ref\|><\|det\|>)({_BOXES})<\|/det\|>""",
    re.VERBOSE,
)
_MARKDOWN_HEADING_PATTERN = re.compile(r"\A#{1,6} +(?=\S)")
_SCRIPT_PATTERN = re.compile(r"[_^] ?\{[^{}]*\}")  # A lone subscript or superscript, such as a footnote marker.
_INLINE_MATH_PATTERN = re.compile(r"( {0,2})\\\(((?:(?!\\[()]).){1,2000})\\\)( {0,2})", re.DOTALL)
_CITATION_PATTERN = re.compile(r"\[[\d,\s–-]+\]")
_NON_TEXT_PLACEHOLDER = "[Non-Text]"

_MIN_NESTED_ITEM_INDENT = 0.015  # As a fraction of the page width.
_MIN_MARGIN_TEXT_ASPECT_RATIO = 5  # Height divided by width, in normalized page coordinates.


class _RawBlock(NamedTuple):
    """A header's normalized label and box, with the unparsed text up to the next header."""

    label: str
    box: BoundingBox | None
    content: str


def parse_blocks(text: str) -> list[Block]:
    """Parse one page's output `text`. Any string is accepted, and boxes are normalized to the range 0 to 1."""
    raw_blocks = _split_at_headers(text)
    list_boxes = [box for label, box, _ in raw_blocks if label == "list" and box]
    blocks = (_build_block(label, box, content, list_boxes) for label, box, content in raw_blocks)
    return _assign_list_levels([block for block in blocks if block.text or block.type in _BLOCK_TYPES_KEPT_WHEN_EMPTY])


def _split_at_headers(text: str) -> list[_RawBlock]:
    """Return a raw block for the text before the first header, followed by one for each header in `text`."""
    headers = list(_HEADER_PATTERN.finditer(text))
    starts = [*(header.start() for header in headers), len(text)]
    raw_blocks = [_RawBlock("text", None, text[: starts[0]])]
    for header, content_end in zip(headers, starts[1:], strict=True):
        label = next(filter(None, header.groups()[0::2]), "")
        coordinates_text = next(filter(None, header.groups()[1::2]), "")
        content = text[header.end() : content_end]
        if header[0].startswith("<|ref|>"):
            label, content = _interpret_ref(label, content)
        raw_blocks.append(_RawBlock(normalize_label(label), _parse_box(coordinates_text), content))
    return raw_blocks


def normalize_label(label: str) -> str:
    """Return `label` stripped and in snake case, the form of the keys of `BLOCK_TYPES_BY_LABEL`."""
    return label.strip().lower().replace("-", "_")


def _interpret_ref(ref: str, content: str) -> tuple[str, str]:
    """Return the label and content of a `<|ref|>` block, whose `ref` is either a label or a grounded line of text."""
    is_label = re.fullmatch(LABEL_PATTERN, ref.strip()) and (ref.islower() or content.strip())
    if not is_label:
        return "text", f"{ref} {content.lstrip()}"
    if BLOCK_TYPES_BY_LABEL.get(normalize_label(ref)) == "heading":  # After a `<|ref|>` header, content is Markdown.
        return ref, _MARKDOWN_HEADING_PATTERN.sub("", content.lstrip())
    return ref, content


def _parse_box(coordinates_text: str) -> BoundingBox | None:
    """Return the normalized box that encloses all complete boxes in `coordinates_text`, or None if it has none."""
    coordinates = re.findall(r"-?\d+(?:\.\d+)?", coordinates_text.rpartition("]")[0])
    edges = [min(max(float(coordinate), 0), GRID_SIZE) / GRID_SIZE for coordinate in coordinates]
    boxes = [BoundingBox.from_corners(edges[start : start + 4]) for start in range(0, len(edges) - 3, 4)]
    return BoundingBox.enclosing_bbox(boxes) if boxes else None


def _build_block(label: str, box: BoundingBox | None, content: str, list_boxes: Sequence[BoundingBox]) -> Block:
    """Return the block for `label` and `content`. Text whose center is in one of `list_boxes` becomes a list item."""
    block_type = BLOCK_TYPES_BY_LABEL.get(label, "text")
    text = content.strip()
    if _NON_TEXT_PLACEHOLDER in text and not text.replace(_NON_TEXT_PLACEHOLDER, "").strip():
        return Block("figure", box, "")
    if block_type == "formula":
        equations = map(str.strip, re.split(r"(?<!\\)\\[][]", text))  # Split at display math delimiters.
        return Block(block_type, box, " \\\\ ".join(filter(None, equations)))
    if block_type == "code":
        return Block(block_type, box, content.strip("\n").rstrip())
    block = Block(block_type, box, _INLINE_MATH_PATTERN.sub(_format_inline_math, text).strip())
    if block_type == "table" or (text.startswith("<table><tr>") and text.endswith("</table>")):
        return build_table_block(box, html_table.parse_cells(block.text))
    if block_type == "heading":
        return replace(block, level=infer_heading_level(text, 2 if label == "sub_title" else 1))
    if label == "aside_text" and box and box.bottom - box.top > _MIN_MARGIN_TEXT_ASPECT_RATIO * (box.right - box.left):
        return replace(block, type="margin")
    is_in_list = box is not None and any(list_box.contains_center(box) for list_box in list_boxes)
    if block_type == "text" and (is_in_list or LIST_MARKER_PATTERN.match(block.text)):
        return extract_list_marker(replace(block, type="list_item", level=1))
    return block


def _format_inline_math(match: re.Match[str]) -> str:
    """Convert a `match` of `_INLINE_MATH_PATTERN` to `$...$`, or to plain text if it is empty or a citation.

    Markdown does not parse dollar signs next to a word as math, so a space is inserted there. A lone subscript or
    superscript stays attached to the preceding word.
    """
    latex = " ".join(match[2].split())
    start, end = match.span()
    previous_character = match.string[max(0, start - 1) : start]
    next_character = match.string[end : end + 1]
    is_math = bool(latex) and not _CITATION_PATTERN.fullmatch(latex)
    needs_leading_space = match[1] or (is_math and re.match(r"[\w/]", previous_character))
    needs_trailing_space = match[3] or (is_math and re.match(r"[\w/\\]", next_character))
    prefix = " " if needs_leading_space and not _SCRIPT_PATTERN.fullmatch(latex) else ""
    suffix = " " if needs_trailing_space and next_character not in ",.;:)" else ""
    return prefix + (f"${latex}$" if is_math else latex) + suffix


def _assign_list_levels(blocks: list[Block]) -> list[Block]:
    """Set the nesting level of each list item in `blocks` from its indentation, in place, and return `blocks`."""
    item_stack: list[BoundingBox] = []
    for index, block in enumerate(blocks):
        box = block.box
        if block.type != "list_item" or box is None:
            item_stack = []
            continue
        item_stack = [parent_box for parent_box in item_stack if _is_nested_item(box, parent_box)]
        item_stack.append(box)
        blocks[index] = replace(block, level=len(item_stack))
    return blocks


def _is_nested_item(box: BoundingBox, parent_box: BoundingBox) -> bool:
    """Return whether `box` starts below the top of `parent_box`, and is indented within its horizontal extent."""
    return parent_box.left + _MIN_NESTED_ITEM_INDENT < box.left < parent_box.right and parent_box.top < box.top
