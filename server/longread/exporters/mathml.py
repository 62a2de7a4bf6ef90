"""Convert LaTeX to MathML, which browsers render with no script or font."""

import html
import re
from collections.abc import Callable
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

from longread.exporters.markdown_escaping import split_inline_math

_MAX_LATEX_CHARACTERS = 10_000
_MAX_DEPTH = 100  # nested MathML elements; a continued fraction takes two for each term
_MACRO_DEFINITION_PATTERN = re.compile(
    r"\\(?:(?:re)?new(?:command|environment)|[gex]?def|let|DeclareMathOperator)(?![A-Za-z])"
)
_ALLOWED_ELEMENT_PATTERN = re.compile(
    "m(?:ath|row|i|n|o|text|space|frac|sqrt|root|style|padded|phantom|enclose|sub|sup|subsup|under|over|underover"
    "|table|tr|td|multiscripts|prescripts)"
)
# No attribute that links, loads a resource, sets a color or moves content.
_ALLOWED_ATTRIBUTE_PATTERN = re.compile(
    "display(?:style)?|mathvariant|stretchy|fence|form|accent(?:under)?|movablelimits|columnalign"
)


def render_mathml(latex: str, *, display: bool) -> str:
    """Return `latex` as MathML, or as escaped source in `<code>` if it cannot be converted."""
    return _convert_latex(latex, display, _serialize_element) or f"<code>{html.escape(latex)}</code>"


def strip_latex_markup(text: str, *, is_formula: bool = False) -> str:
    """Return `text` on one line, with its math reduced to plain symbols. With `is_formula`, all of it is math."""
    parts = ["", text] if is_formula else split_inline_math(text)
    return " ".join("".join(_extract_symbols(part) if index % 2 else part for index, part in enumerate(parts)).split())


def _extract_symbols(latex: str) -> str:
    return _convert_latex(latex, False, lambda tree: "".join(map(html.unescape, tree.itertext()))) or latex


def _convert_latex(latex: str, display: bool, serialize: Callable[[Element], str]) -> str | None:
    """Return `serialize(tree)` for the MathML tree of `latex`, or None if it is invalid or exceeds a limit."""
    if len(latex) > _MAX_LATEX_CHARACTERS or _MACRO_DEFINITION_PATTERN.search(
        latex
    ):  # a few macros can expand without end
        return None
    try:
        tree = convert_to_element(latex, display="block" if display else "inline")
        return serialize(tree) if _measure_depth(tree) <= _MAX_DEPTH else None
    except Exception:  # its errors have no common base
        return None


def _measure_depth(root: Element) -> int:
    """Return the number of elements on the longest path from `root` to a leaf."""
    depth = 0
    level = [root]
    while level:
        depth += 1
        level = [child for element in level for child in element]
    return depth


def _serialize_element(element: Element) -> str:
    """Return `element` as markup, with only allowed tags and attributes.

    The library's own serializer would pass a formula's text through unescaped.
    """
    tag = element.tag if _ALLOWED_ELEMENT_PATTERN.fullmatch(element.tag) else "mrow"
    allowed_attributes = [
        (name, value) for name, value in element.attrib.items() if _ALLOWED_ATTRIBUTE_PATTERN.fullmatch(name)
    ]
    if element.get("linethickness") == "0":
        allowed_attributes.append(("linethickness", "0"))
    if tag == "mspace" and not element.get("width", "-").startswith(("-", "neg")):
        allowed_attributes.append(("width", "0.25em"))
    attributes = "".join(f' {name}="{html.escape(value)}"' for name, value in allowed_attributes)
    text = html.escape(html.unescape(element.text or ""))
    return f"<{tag}{attributes}>{text}{''.join(map(_serialize_element, element))}</{tag}>"
