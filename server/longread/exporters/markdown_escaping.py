"""Escape a document's text for Markdown, while its inline math stays math."""

import re

# No space just inside the dollar signs and no digit just after, as in Pandoc. That leaves most prices alone; and only
# what is plainly LaTeX may touch a word, which leaves shell variables alone.
_MATH_SPAN = r"\$(?=\S)[^$\n]{1,400}(?<=[^\s\\])\$"
_INLINE_MATH_PATTERN = re.compile(
    rf"((?<![\\\w/]){_MATH_SPAN}(?![\w/])|(?<!\\)(?=\$[^$]{{0,400}}[_^]\{{){_MATH_SPAN}(?!\d))"
)
_ADJACENT_SCRIPTS_PATTERN = re.compile(r"(?<=\})\$\$(?=[_^]\{)")  # `$_{2}$$^{+}$` would parse as display math
_INLINE_SYNTAX_PATTERN = re.compile(r"[\\`*$|~]|<(?!\s)|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|\[\^|\](?=[(\[:])")
_BLOCK_SYNTAX_PATTERN = re.compile(r"^(?:\d{1,9}(?=[.)](?:\s|$))|(?=[#>]|[-+](?:[\s-]|$)|\[[ xX]\]))")


def split_inline_math(text: str) -> list[str]:
    """Split `text` at its `$...$` spans, with whitespace collapsed. Even indices are text, and odd ones LaTeX."""
    parts = _INLINE_MATH_PATTERN.split(_ADJACENT_SCRIPTS_PATTERN.sub("{}", " ".join(text.split())))
    return [part[1:-1] if index % 2 else part for index, part in enumerate(parts)]


def escape_inline_text(text: str) -> str:
    """Return `text` on one line, escaped for use inside a heading or a list item."""
    parts = enumerate(split_inline_math(text))
    return "".join(
        f"${escape_latex(part)}$" if index % 2 else _INLINE_SYNTAX_PATTERN.sub(_escape_match, part)
        for index, part in parts
    )


def escape_table_cell(text: str) -> str:
    """Escape `text` as inline text, and also each `|`, which would end the cell even within math."""
    return re.sub(r"\\.|\|", lambda match: r"\|" if match[0] == "|" else match[0], escape_inline_text(text))


def escape_paragraph(text: str) -> str:
    """Escape `text` as inline text, and also any start that would open a heading, a quote or a list."""
    return _BLOCK_SYNTAX_PATTERN.sub(r"\g<0>\\", escape_inline_text(text))


def escape_latex(latex: str) -> str:
    """Return `latex` on one line, with no HTML, link or code syntax that a renderer without math would act on."""
    replacements = {"<": "< ", "$": r"\$", "`": "'", "]": "] "}
    return re.sub(
        r"\\.|<(?! )|[$`]|\](?=[(\[:])", lambda m: replacements.get(m[0], m[0]), " ".join(latex.split())
    ).strip()


def _escape_match(match: re.Match[str]) -> str:
    return {"<": "&lt;", "&": "&amp;"}.get(match[0], "\\" + match[0])
