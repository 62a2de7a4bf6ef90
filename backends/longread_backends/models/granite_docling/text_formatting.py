"""Predict how granite-docling normalizes whitespace, punctuation and math in the text that it transcribes."""

import re
import unicodedata
from collections.abc import Sequence

from longread_backends.layout.text_lines import TextLine, TextSpan
from longread_backends.layout.text_normalization import normalize_paragraph

_PUNCTUATION_TABLE = str.maketrans({**dict.fromkeys("“”", '"'), **dict.fromkeys("‐‑–—−", "-"), "\uf0b7": "·"})
_MATH_ALPHANUMERIC_PATTERN = re.compile("[\U0001d400-\U0001d7ff]")


def format_paragraph(lines: Sequence[TextLine], output_text: str = "") -> str:
    """Predict the model's text for `lines`, with a space at each font change.

    The model is consistent within a page, so subscripts and superscripts use LaTeX, and mathematical letters are
    preserved, only if `output_text` already does the same.
    """
    use_latex_scripts = "$_{" in output_text or "$^{" in output_text
    text = "\n".join("".join(_format_span(span, use_latex_scripts) for span in line.spans).strip() for line in lines)
    if _MATH_ALPHANUMERIC_PATTERN.search(text) and not _MATH_ALPHANUMERIC_PATTERN.search(output_text):
        text = _MATH_ALPHANUMERIC_PATTERN.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return normalize_paragraph(text).translate(_PUNCTUATION_TABLE)


def format_cell_text(lines: Sequence[TextLine], output_text: str) -> str:
    """Predict the model's text for a table cell that consists of `lines`.

    On some pages, the model adds a space at each line or font change even if one is already there. That is predicted
    if `output_text` contains a double space.
    """
    if "  " not in output_text:
        return format_paragraph(lines)
    span_texts = (span.text.translate(_PUNCTUATION_TABLE) for line in lines for span in (*line.spans, TextSpan("")))
    return re.sub("   +", "  ", " ".join(span_texts)).strip()


def _format_span(span: TextSpan, use_latex_scripts: bool) -> str:
    """Return `span` as LaTeX if it is a sub- or superscript and `use_latex_scripts`, or else after a space."""
    return f"${span.script}{{{span.text.strip()}}}$" if use_latex_scripts and span.script else " " + span.text
