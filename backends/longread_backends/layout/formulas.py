"""Predict the LaTeX of a formula from its glyphs in the text layer."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby

from longread_backends.layout.text_lines import TextLine, TextSpan, get_line_height
from longread_backends.layout.thresholds import MAX_SCRIPT_SIZE_RATIO

_PUNCTUATION_TO_ASCII = str.maketrans(dict.fromkeys("‐‑–—−", "-") | {"’": "'", "∗": "*"})
_ACCENT_COMMANDS = {"\u0304": "bar", "ˆ": "hat", "\u0303": "tilde", "\u0307": "dot"}  # Keys are in NFKC form.
_SYMBOL_PATTERN = re.compile(
    rf"(?P<function>arg|cos|det|exp|lim|ln|log|max|min|sin|sup|tan)(?![a-z]{{2}})|(?P<word>[A-Za-z-]*[A-Za-z]{{3}})"
    rf"|(?P<accent>[{''.join(_ACCENT_COMMANDS)}])\s*(?P<base>\w)|[^\s\u200b\ue000-\uf8ff\ufffd]"
)
_EQUATION_NUMBER_PATTERN = re.compile(r"\s*\(\d[\d.]*\)\s*")
_SYMBOL_COMMANDS: dict[str, str] = dict(
    re.findall(
        r"(\S)(\\\S+)",
        r"""∈\in ∉\notin ⊂\subset ⊃\supset ⊆\subseteq ∪\cup ∩\cap ∅\emptyset ∀\forall ∃\exists ∧\wedge ∨\vee ⊕\oplus
        →\rightarrow ←\leftarrow ↦\mapsto ∆\Delta ⋅\cdot ‖\| {\{ }\} …\dots
        ⇒\Rightarrow ⇔\Leftrightarrow ≤\leq ≥\geq ≠\neq ≈\approx ≡\equiv ∼\sim ±\pm ×\times ·\cdot ∘\circ ⊗\otimes
        ∞\infty ∂\partial ∇\nabla ∑\sum ∏\prod ∫\int √\sqrt ⟨\langle ⟩\rangle ′\prime""",
    )
)
_MAX_SUPERSCRIPT_OFFSET_RATIO = 0.2  # of the tallest line's height, below the top of the base line


def predict_latex(lines: Sequence[TextLine]) -> str:
    """Return the LaTeX of the formula in `lines`, with a space between symbols and no equation number."""
    latex_tokens: list[str] = []
    for script, spans in groupby(_iter_formula_spans(lines), lambda span: span.script):
        text = unicodedata.normalize("NFKC", " ".join(span.text for span in spans)).translate(_PUNCTUATION_TO_ASCII)
        symbols = [_format_symbol(match) for match in _SYMBOL_PATTERN.finditer(text)]
        latex_tokens += [script, "{", *symbols, "}"] if script and symbols else symbols
    return " ".join(latex_tokens)


def _iter_formula_spans(lines: Sequence[TextLine]) -> Iterator[TextSpan]:
    """Yield the non-blank spans of `lines`. A small line becomes a subscript or superscript of the last full one."""
    max_height = max(map(get_line_height, lines), default=0)
    base_line = None
    for line in lines:
        if _EQUATION_NUMBER_PATTERN.fullmatch(line.text):
            continue
        if base_line is None or get_line_height(line) > MAX_SCRIPT_SIZE_RATIO * max_height:
            base_line = line
            yield from (span for span in line.spans if span.text.strip())
        else:
            is_superscript = line.box.top < base_line.box.top + _MAX_SUPERSCRIPT_OFFSET_RATIO * max_height
            yield TextSpan(line.text, "^" if is_superscript else "_")


def _format_symbol(match: re.Match[str]) -> str:
    """Return the LaTeX for a match of `_SYMBOL_PATTERN`: an accented letter, a word, a function or one character."""
    if match["accent"]:
        return f"\\{_ACCENT_COMMANDS[match['accent']]} {{ {_format_character(match['base'])} }}"
    if match["word"]:
        return f"\\text {{{match[0]}}}"
    return f"\\{match[0]}" if match["function"] else _format_character(match[0])


def _format_character(character: str) -> str:
    """Return the LaTeX command for a Greek letter or a known symbol, and any other `character` unchanged."""
    if greek_letter := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, "")):
        name = greek_letter[2].lower().replace("lamda", "lambda")
        return "\\" + (name if greek_letter[1] == "SMALL" else name.title())
    return _SYMBOL_COMMANDS.get(character, character)
