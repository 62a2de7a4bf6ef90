"""Text normalization and word splitting, for comparing model output with a text layer."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise

# In scripts without spaces (Thai, Lao, Burmese, Khmer, kana and Han), each character counts as a word.
UNSPACED_SCRIPT_RANGES = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = re.compile(rf"[^\W\d_{UNSPACED_SCRIPT_RANGES}]+|\d+|[{UNSPACED_SCRIPT_RANGES}]")
_WORD_OR_SYMBOL_PATTERN = re.compile(rf"{_WORD_PATTERN.pattern}|\S")
TRAILING_WORD_PATTERN = rf"[^\W{UNSPACED_SCRIPT_RANGES}]{{1,40}}\Z"  # the last word, which may be incomplete
# Maps each spacing accent to its combining form.
_COMBINING_ACCENTS = dict(zip("¨´ˆ˜¸˘ˇ˚˝", "\u0308\u0301\u0302\u0303\u0327\u0306\u030c\u030a\u030b", strict=True))
_SPACING_ACCENT_PATTERN = re.compile(rf"([{''.join(_COMBINING_ACCENTS)}])([aceginouyzıACEGINOUYZ])")
_TYPOGRAPHY_TO_PLAIN = str.maketrans(
    {**dict.fromkeys("‘’", "'"), "\u200b": ""} | {glyph: unicodedata.normalize("NFKC", glyph) for glyph in "ﬀﬁﬂﬃﬄ"}
)


def normalize_paragraph(text: str) -> str:
    """Return `text` as the models generate prose: one line, dehyphenated, with no ligatures or curly apostrophes."""
    return " ".join(re.sub(r"(?<=\w)[-\xad]\n", "", text).translate(_TYPOGRAPHY_TO_PLAIN).split())


def join_hyphenated_lines(text: str) -> str:
    """Join each line of `text` that ends in a hyphen to the next.

    The hyphen is removed between a letter and a lowercase letter. It is kept elsewhere, as in a range or before a name.
    """
    return re.sub(
        r"(?<=(\w))[-\xad]\n(?=(\w))", lambda match: "" if match[1].isalpha() and match[2].islower() else "-", text
    )


def compose_accents(text: str) -> str:
    """Combine each spacing accent in `text` with the next letter. TeX draws the two as separate characters."""
    return _SPACING_ACCENT_PATTERN.sub(_compose_accent, text)


def _compose_accent(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFC", match[2].replace("ı", "i") + _COMBINING_ACCENTS[match[1]])


def split_words(text: str) -> list[str]:
    """Return the words and digit sequences of `text`, dehyphenated, NFKC-normalized and case-folded."""
    return _WORD_PATTERN.findall(_normalize_for_comparison(text))


def split_words_and_symbols(text: str) -> list[str]:
    """Split `text` as `split_words` does, but also keep each symbol as an item. Dashes become "-"."""
    return _WORD_OR_SYMBOL_PATTERN.findall(re.sub("[‐-―−]", "-", _normalize_for_comparison(text)))


def _normalize_for_comparison(text: str) -> str:
    """Remove hyphenated line breaks from `text`, then apply NFKC and case folding."""
    return unicodedata.normalize("NFKC", re.sub("[-\xad]\n", "", text)).casefold()


def collect_ngrams(words: Sequence[str]) -> set[str]:
    """Return the unigrams and the space-joined bigrams of `words`."""
    return {*words, *map(" ".join, pairwise(words))}
