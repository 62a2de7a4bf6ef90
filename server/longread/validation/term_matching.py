"""Compare texts by their terms (words, numbers and units), ignoring case, spacing and most punctuation."""

import re
import unicodedata
from collections import Counter

from longread_backends.layout.text_normalization import UNSPACED_SCRIPT_RANGES, compose_accents, join_hyphenated_lines

# Parentheses belong to a number, since they mark a negative amount in accounting.
_NUMBER = r"\(\d+[.,][\d.,]*\d\)|(?:(?<![\w)\]%.-])-)?\d+(?:[.,]\d+)*|[%£€¥]"
_TERM = rf"{_NUMBER}|[^\W\d_{UNSPACED_SCRIPT_RANGES}]{{2,}}|[{UNSPACED_SCRIPT_RANGES}]"
_PROSE_TERM_PATTERN = re.compile(_TERM)
_TABLE_TERM_PATTERN = re.compile(_TERM + "|[a-z]")
_IGNORED_CHARACTER_PATTERN = re.compile(r"[^\w\t.,%£€¥()-]|_|-(?! ?\d)|\((?! ?\d)|(?<!\d)(?<!\d )\)")
_COMB_FIELD_PATTERN = re.compile(r"\b[A-Z](?:\s[A-Z]\b){2,}")  # A form field with one box for each letter.
_DASH_TRANSLATION = str.maketrans(dict.fromkeys("‐‑‒–—―−", "-") | {"\xad": "-"})
_INLINE_MATH_PATTERN = re.compile(r"\$(?=[^$\n]{0,400}[\\^_])[^$\n]{1,400}\$")
_LATEX_MARKUP_PATTERN = re.compile(r"\\[a-zA-Z]+|[${}^_]")


def is_numeric_term(term: str) -> bool:
    """Return whether `term`, a key of `TermCounts.terms`, is a number, or a percent or currency sign."""
    return not term[-1].isalpha()


def normalize_alphanumeric(text: str) -> str:
    """Return the letters and digits of `text`, case-folded and without accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text).casefold()))


class TermCounts:
    """The multiset of terms in a text, in which a tab separates table cells.

    A single letter is a term only if `is_table_text`. In prose it is often a symbol with no fixed transcription.
    """

    def __init__(self, text: str, *, is_table_text: bool = False) -> None:
        text = unicodedata.normalize("NFKC", compose_accents(text)).translate(_DASH_TRANSLATION)
        text = join_hyphenated_lines(text)
        text = _INLINE_MATH_PATTERN.sub(lambda match: _LATEX_MARKUP_PATTERN.sub(" ", match[0]), text)
        if not is_table_text:
            text = _COMB_FIELD_PATTERN.sub(lambda match: "".join(match[0].split()), text)
        text = text.casefold()
        term_pattern = _TABLE_TERM_PATTERN if is_table_text else _PROSE_TERM_PATTERN
        self.terms = Counter(term_pattern.findall(text))
        self._compact_text = _IGNORED_CHARACTER_PATTERN.sub("", text)

    def find_terms_missing_from(self, other: "TermCounts") -> Counter[str]:
        """Return the terms that `other` lacks. A term that it has with different spacing, such as `1 . 5`, matches."""
        unmatched_terms = self.terms - other.terms
        substring_surplus = Counter(
            {term: self._compact_text.count(term) - other._compact_text.count(term) for term in unmatched_terms}
        )
        return unmatched_terms & substring_surplus
