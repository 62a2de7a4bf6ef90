"""Repair and parse DAN's layout tags. A circled lowercase letter opens a region, and its uppercase form closes it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from longread_backends.layout.blocks import BlockType


class TagGrammar(NamedTuple):
    """The layout tags of one dataset. Each mapping is keyed by opening tag."""

    parent_tags: Mapping[str, str | None]  # The required enclosing tag, or None for a top-level tag.
    block_types: Mapping[str, BlockType]  # Only for regions whose block type is not "text".
    region_names: Mapping[str, str]


_RIMES_REGION_NAMES = {
    "ⓢ": "sender",
    "ⓡ": "recipient",
    "ⓦ": "date_and_place",
    "ⓨ": "subject",
    "ⓞ": "opening",
    "ⓑ": "body",
    "ⓟ": "postscript",
}
RIMES_GRAMMAR = TagGrammar(dict.fromkeys(_RIMES_REGION_NAMES), {}, _RIMES_REGION_NAMES)
READ_GRAMMAR = TagGrammar(
    {"ⓟ": None, "ⓝ": "ⓟ", "ⓢ": "ⓟ", "ⓐ": "ⓢ", "ⓑ": "ⓢ"},
    {"ⓝ": "header"},
    {"ⓟ": "page", "ⓝ": "page_number", "ⓢ": "section", "ⓐ": "annotation", "ⓑ": "body"},
)


def select_grammar(alphabet: Iterable[str]) -> TagGrammar:
    """Return the READ grammar if the model's `alphabet` has READ's page number tag, and the RIMES grammar otherwise."""
    return READ_GRAMMAR if "ⓝ" in alphabet else RIMES_GRAMMAR


class DecodedSymbol(NamedTuple):
    """One output character or tag."""

    text: str
    probability: float = 0  # The model's probability, or 0 for a tag that `repair_tags` inserted.


class TagRepairResult(NamedTuple):
    """The result of `repair_tags`."""

    symbols: list[DecodedSymbol]
    edit_count: int  # The number of tags inserted or deleted.


def repair_tags(symbols: Iterable[DecodedSymbol], grammar: TagGrammar) -> TagRepairResult:
    """Insert and delete tags in `symbols` so that they are balanced and nest as `grammar` requires. Text is unchanged.

    If `grammar` is hierarchical, as READ's is, text outside all regions is enclosed in the root tag.
    """
    repaired_symbols: list[DecodedSymbol] = []
    tag_stack: list[str] = []
    edit_count = 0

    def set_tag_stack(target_stack: list[str]) -> None:
        """Insert the closing and opening tags that turn `tag_stack` into `target_stack`."""
        nonlocal edit_count
        previous_length = len(repaired_symbols)
        while tag_stack != target_stack[: len(tag_stack)]:
            repaired_symbols.append(DecodedSymbol(tag_stack.pop().upper()))
        repaired_symbols.extend(map(DecodedSymbol, target_stack[len(tag_stack) :]))
        tag_stack[:] = target_stack
        edit_count += len(repaired_symbols) - previous_length

    for symbol in symbols:
        opening_tag = symbol.text.lower()
        if symbol.text in grammar.parent_tags:  # An opening tag.
            set_tag_stack(_get_ancestor_tags(opening_tag, grammar))
            tag_stack.append(opening_tag)
        elif opening_tag in tag_stack:  # The closing tag of an open region.
            set_tag_stack(tag_stack[: tag_stack.index(opening_tag) + 1])
            tag_stack.pop()
        elif opening_tag in grammar.parent_tags:  # An unmatched closing tag, which is deleted.
            edit_count += 1
            continue
        elif not tag_stack and any(grammar.parent_tags.values()):  # Text outside the root region.
            set_tag_stack([next(iter(grammar.parent_tags))])
        repaired_symbols.append(symbol)
    set_tag_stack([])
    return TagRepairResult(repaired_symbols, edit_count)


def _get_ancestor_tags(opening_tag: str, grammar: TagGrammar) -> list[str]:
    """Return the tags that must enclose `opening_tag`, outermost first."""
    parent_tag = grammar.parent_tags[opening_tag]
    return [] if parent_tag is None else [*_get_ancestor_tags(parent_tag, grammar), parent_tag]


class RegionSegment(NamedTuple):
    """The text between two consecutive tags."""

    region_tag: str | None  # The opening tag of the innermost enclosing region, if any.
    symbols: list[DecodedSymbol]


def split_region_segments(repaired_symbols: Iterable[DecodedSymbol], grammar: TagGrammar) -> Iterator[RegionSegment]:
    """Split `repaired_symbols`, whose tags must be balanced, at each tag. Empty segments are yielded too."""
    tag_stack: list[str | None] = [None]
    segment_symbols: list[DecodedSymbol] = []
    for symbol in repaired_symbols:
        if symbol.text.lower() not in grammar.parent_tags:
            segment_symbols.append(symbol)
            continue
        yield RegionSegment(tag_stack[-1], segment_symbols)
        tag_stack = [*tag_stack, symbol.text] if symbol.text in grammar.parent_tags else tag_stack[:-1]
        segment_symbols = []
    yield RegionSegment(None, segment_symbols)
