"""Parse DocTags output into blocks.

Tags are distinguished from text by token ID. The model can also generate a tag's token when the page's own text
contains that tag, so inside an element a tag is markup only if it fits the grammar: an opening tag is followed by a
box, and a closing tag ends its line.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from tokenizers import Tokenizer

from longread_backends.layout.blocks import (
    Block,
    BlockType,
    build_table_block,
    extract_list_marker,
    infer_heading_level,
)
from longread_backends.layout.geometry import BoundingBox
from longread_backends.models.granite_docling import otsl

GRID_SIZE = 500  # The output coordinate of the page's right and bottom edges.

BLOCK_TYPES_BY_LABEL: Mapping[str, BlockType] = {
    "title": "title",
    **{f"section_header_level_{level}": "heading" for level in range(1, 7)},
    **dict.fromkeys(("text", "paragraph", "references", "form", "key_value_region", "key_", "value_"), "text"),
    "list_item": "list_item",
    "checkbox_selected": "checkbox",
    "checkbox_unselected": "checkbox",
    "otsl": "table",
    "formula": "formula",
    "code": "code",
    "picture": "figure",
    "chart": "figure",
    "caption": "caption",
    "footnote": "footnote",
    "page_header": "header",
    "page_footer": "footer",
}
_BLOCK_TYPES_KEPT_WHEN_EMPTY = ("table", "figure", "code", "formula", "checkbox")
_LIST_LABELS = ("ordered_list", "unordered_list")

_LOCATIONS_PATTERN = re.compile(r"(?:<?loc_\d{1,4}>|<(?:loc_?\d{0,4})?$)+")  # May be malformed or truncated.
_FIELD_NUMBER_PATTERN = re.compile(r"^\d*>?")
# The model generates these group tags as ordinary text tokens.
_GROUP_TAG_PATTERN = re.compile(r"</?(?:inline|document_index)>(?=(?:<loc_\d+>)*\s*$)")
_FIGURE_CLASS_PATTERN = re.compile(r"^(?:<[a-z_]+>)+")
_CODE_LANGUAGE_PATTERN = re.compile(r"<_([\w+#-]+)_>")
_ITEM_LABEL_PATTERN = re.compile(r"\(?\w{1,4}[.)]|\[\w+\]")  # Such as "(c)", which Markdown cannot use as a marker.

TaggedText = tuple[str, str]  # A tag, and the text between it and the next tag.


def split_at_tags(
    token_ids: Sequence[int], tags_by_token_id: Mapping[int, str], tokenizer: Tokenizer
) -> list[TaggedText]:
    """Split `token_ids` at each tag token and decode the text between. The first item has an empty tag."""
    tagged_texts = [("", "")]
    for is_tag, group in groupby(token_ids, tags_by_token_id.__contains__):
        if is_tag:
            tagged_texts += [(tags_by_token_id[token_id], "") for token_id in group]
        else:
            tagged_texts[-1] = tagged_texts[-1][0], tokenizer.decode(list(group))
    return tagged_texts


def parse_blocks(tagged_texts: Sequence[TaggedText]) -> list[Block]:
    """Parse one page's `tagged_texts`. Any sequence is accepted, and boxes are normalized to the range 0 to 1."""
    parser = _DocTagsParser()
    for tag, text in tagged_texts:
        parser.feed_tag(tag, text)
    parser.close_element()
    return parser.blocks


@dataclass
class _DocTagsElement:
    """An element that is being parsed. `cells` holds the OTSL tags of a table, with their text."""

    label: str
    box: BoundingBox | None
    text: str
    cells: list[TaggedText] = field(default_factory=list)


class _DocTagsParser:
    """An incremental parser with at most one open element. Closed elements are collected in `blocks`."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._element: _DocTagsElement | None = None
        self._list_item_counts: list[int | None] = []  # One entry per open list; None for an unordered list.

    def feed_tag(self, tag: str, text: str) -> None:
        """Consume `tag` and the `text` that follows it."""
        label = tag.strip("</>")
        is_closing = tag.startswith("</")
        text = _GROUP_TAG_PATTERN.sub("", text)
        if tag.endswith("_"):  # Tags such as `<key_`, `</value_` and `<link_` continue with a number and ">".
            text = _FIELD_NUMBER_PATTERN.sub("", text)
        if self._is_literal_text(tag, label, text):
            self._append_text(tag + text)
        elif tag in otsl.TABLE_TAGS:
            self._append_cell(tag, text)
        elif label in BLOCK_TYPES_BY_LABEL and not is_closing:
            self._open_element(label, text)
        else:
            self.close_element()
            if label in _LIST_LABELS and is_closing:
                self._list_item_counts = self._list_item_counts[:-1]
            elif label in _LIST_LABELS:
                self._list_item_counts.append(0 if label == "ordered_list" else None)
            self._open_element("text", text.lstrip())  # Text outside any element becomes its own block.
            self.close_element()

    def _is_literal_text(self, tag: str, label: str, text: str) -> bool:
        """Return whether `tag`, followed by `text`, belongs to the open element's text and is not markup."""
        if self._element is None or tag.endswith("_") or tag == "<|end_of_text|>":
            return False
        if tag in otsl.TABLE_TAGS:
            return BLOCK_TYPES_BY_LABEL[self._element.label] not in ("table", "figure")
        if tag.startswith("</"):
            return bool(text.strip()) and not (label == self._element.label and text.startswith("\n"))
        return bool(text.strip()) and not _LOCATIONS_PATTERN.match(text)

    def _open_element(self, label: str, text: str) -> None:
        """Close the open element and open one for `label`. Location tags at the start of `text` give its box."""
        self.close_element()
        if locations := _LOCATIONS_PATTERN.match(text):
            self._element = _DocTagsElement(label, _parse_box(locations[0]), text[locations.end() :])
        else:
            self._element = _DocTagsElement(label, None, text)

    def _append_text(self, text: str) -> None:
        """Append `text` to the last cell of the open element or, if it has no cells, to its text."""
        assert self._element
        if cells := self._element.cells:
            cells[-1] = cells[-1][0], cells[-1][1] + text
        else:
            self._element.text += text

    def _append_cell(self, tag: str, text: str) -> None:
        """Append a cell to the open table. For chart data or a missing `<otsl>` tag, open a table first."""
        if self._element is None or self._element.label != "otsl":
            box = self._element.box if self._element else None
            self.close_element()
            self._element = _DocTagsElement("otsl", box, "")
        self._element.cells.append((tag, text))

    def close_element(self) -> None:
        """Convert the open element, if any, to a block and add it to `blocks`. Empty text blocks are dropped."""
        if self._element is None:
            return
        block = self._build_block(self._element)
        self._element = None
        if not block.text and block.type not in _BLOCK_TYPES_KEPT_WHEN_EMPTY:
            return
        # The model generates a caption after its table or figure even if it is above it on the page.
        if self.blocks and _is_caption_above(block, self.blocks[-1]):
            self.blocks.insert(-1, block)
        else:
            self.blocks.append(block)

    def _build_block(self, element: _DocTagsElement) -> Block:
        block = Block(BLOCK_TYPES_BY_LABEL[element.label], element.box, element.text.strip())
        match block.type:
            case "heading":
                return replace(block, level=infer_heading_level(block.text, int(element.label[-1])))
            case "list_item":
                return self._build_list_item(block)
            case "checkbox":
                return replace(block, selected=element.label == "checkbox_selected")
            case "figure":
                return replace(block, text=_FIGURE_CLASS_PATTERN.sub("", block.text))
            case "code" if language_match := _CODE_LANGUAGE_PATTERN.match(element.text):
                language = None if language_match[1] == "unknown" else language_match[1].lower()
                code = element.text[language_match.end() :].strip("\n").rstrip()
                return replace(block, text=code, language=language)
            case "table":
                return build_table_block(block.box, otsl.parse_cells([("<nl>", element.text), *element.cells]))
        return block

    def _build_list_item(self, block: Block) -> Block:
        """Return `block` with its level and marker. In an ordered list, count it, and number it if it has no label."""
        item = extract_list_marker(replace(block, level=max(1, len(self._list_item_counts))))
        item_count = self._list_item_counts[-1] if self._list_item_counts else None
        if item_count is None:
            return item
        self._list_item_counts[-1] = item_count + 1
        if item.marker or _ITEM_LABEL_PATTERN.match(block.text):
            return item
        return replace(item, marker=f"{item_count + 1}.")


def _is_caption_above(block: Block, other: Block) -> bool:
    """Return whether `block` is a caption that starts above the table or figure `other` and overlaps it along x."""
    if block.type != "caption" or other.type not in ("table", "figure") or not block.box or not other.box:
        return False
    return block.box.top < other.box.top and block.box.left < other.box.right and other.box.left < block.box.right


def _parse_box(location_tags: str) -> BoundingBox | None:
    """Return the normalized box of `location_tags`, or None if it has fewer than four complete `<loc_N>` tags."""
    coordinates = [min(int(digits), GRID_SIZE) / GRID_SIZE for digits in re.findall(r"(\d+)>", location_tags)]
    return BoundingBox.from_corners(coordinates) if len(coordinates) >= 4 else None
