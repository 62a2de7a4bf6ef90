"""Unlimited-OCR's output markup, which the draft proposer uses to predict output from a text layer."""

import re
from collections.abc import Mapping, Sequence

from longread_backends.layout.formulas import predict_latex
from longread_backends.layout.line_tables import infer_table_grid
from longread_backends.layout.paragraphs import BlockRole
from longread_backends.layout.text_lines import TextLine, TextSpan
from longread_backends.layout.text_normalization import normalize_paragraph
from longread_backends.models.unlimited_ocr import grammar
from longread_backends.protocol.markup import BlockHeader, OutputMarkup, PageBreak

_LABELS_BY_ROLE: Mapping[BlockRole, str] = {
    "text": "text",
    "heading": "title",
    "list_item": "text",
    "caption": "image_caption",
    "formula": "equation",
    "table": "table",
    "figure": "image",
    "header": "header",
    "footer": "page_number",
    "group": "list",
    "margin": "aside_text",
}
_ROLES_BY_LABEL: Mapping[str, BlockRole] = {
    **{label: role for role, label in reversed(list(_LABELS_BY_ROLE.items()))},  # The first role of a label is used.
    "footer": "footer",
    "sub_title": "heading",
}
_TERMINATORS_BY_LABEL = {"table": "</table>\n", "equation": "\n\\]\n"}

# Unlike `grammar`, which also accepts malformed headers, these match only well-formed headers with a single box.
_LABEL = rf"\s*({grammar.LABEL_PATTERN})"
_AFTER_LABEL = r"\s*(?:<\|/ref\|>\s*<\|det\|>\s*)?"
_COORDINATES = r"\s*,\s*".join([r"(\d{1,3})"] * 4)
_HEADER_PATTERN = re.compile(rf"<\|(?:det|ref)\|>{_LABEL}{_AFTER_LABEL}\[[\[\s]*{_COORDINATES}\s*\][\]\s]*<\|/det\|>")
_PARTIAL_BOX = r"(?: +|<\|/ref\|>(?:<\|det\|>)?|(?=\[))\[{0,2} ?((?:\d{1,3}(?:, ?| ?\]\]? ?)?){0,4})"
_PARTIAL_HEADER_PATTERN = re.compile(rf"(?<=<\|det\|>|<\|ref\|>){_LABEL}(?:{_PARTIAL_BOX})?\Z")
_MAX_PARTIAL_HEADER_CHARACTERS = 64
_PAGE_BREAK_PATTERN = re.compile(
    r"<PAGE>(?=<\|(?:det|ref)\|>)|(?:^|(?<=\n)|(?<=<PAGE>))<PAGE>(?=\s?(?:<PAGE>|<\|(?:det|ref)\|>|\w+ \[\d|<｜end))"
)
_BODY_MARKUP_PATTERN = re.compile(  # HTML table tags and LaTeX syntax.
    r"</?t(?:able|[dr])(?: \w+span=\"\d+\")*>|\\(?:frac|left|right|math\w\w+|text|quad|[,;! ])(?![a-z])"
    r"|\\[][()]|[\\^_{}]"
)

_STRAIGHT_QUOTES_TABLE = str.maketrans("“”", '""')
_BULLET_PATTERN = re.compile(r"^[•·‣◦▪■●○►➢\ue000-\uf8ff]\s*")
_DOT_LEADER_PATTERN = re.compile(r"\s*(?:\. ?){5,}\s*")


class UnlimitedOcrMarkup(OutputMarkup):
    """Markup with `<|det|>` headers, HTML tables and LaTeX math. `eos_token` is the text of the EOS token."""

    grid_size = grammar.GRID_SIZE, grammar.GRID_SIZE
    header_pattern = _HEADER_PATTERN
    labels_by_role = _LABELS_BY_ROLE
    roles_by_label = _ROLES_BY_LABEL
    page_break = PageBreak("<PAGE>", _PAGE_BREAK_PATTERN)
    table_tags = frozenset({"<td>", "</td>", "<tr>", "</tr>"})
    ignored_text_pattern = re.compile(_BODY_MARKUP_PATTERN.pattern + r"|\.{2,}")

    def __init__(self, eos_token: str) -> None:
        self._eos_token = eos_token

    def find_partial_header(self, text: str) -> BlockHeader | None:
        """Return the incomplete header that ends `text`, or None. A prefix of a known label is completed."""
        match = _PARTIAL_HEADER_PATTERN.search(text, max(0, len(text) - _MAX_PARTIAL_HEADER_CHARACTERS))
        if match is None:
            return None
        label, coordinates_text = match.groups()
        if coordinates_text is None and label not in grammar.BLOCK_TYPES_BY_LABEL:
            label = next((known for known in grammar.BLOCK_TYPES_BY_LABEL if known.startswith(label)), label)
        coordinates = tuple(map(int, re.findall(r"\d+", coordinates_text or "")[:4]))
        return BlockHeader(label, coordinates, *match.span())

    def get_role(self, label: str) -> BlockRole:
        return super().get_role(grammar.normalize_label(label))

    def strip_markup(self, text: str) -> str:
        return _BODY_MARKUP_PATTERN.sub(" ", _HEADER_PATTERN.sub(" ", text))

    def format_header(self, label: str, coordinates: Sequence[int]) -> list[str]:
        left, top, right, bottom = map(str, coordinates)
        return [f"{label} [", left, ", ", top, ", ", right, ", ", bottom, "]<|/det|>"]

    def format_body(self, label: str, lines: Sequence[TextLine], output_text: str) -> str:
        match label:
            case "image" | "list":
                return ""
            case "equation":
                return "\\[\n" + predict_latex(lines).replace("{ ", "{").replace(" }", "}")
            case "table":
                return _format_table(lines, output_text)
        return _format_paragraph(lines, output_text)

    def get_block_terminator(self, label: str) -> str:
        return _TERMINATORS_BY_LABEL.get(label, "\n")

    def format_separator(self, previous_labels: Sequence[str], next_label: str | None) -> str:
        terminator = self.get_block_terminator(previous_labels[-1]) if previous_labels else ""
        if next_label:
            return terminator + "<|det|>"
        return terminator[:-1] + self._eos_token  # The EOS token replaces the final newline.


def _format_table(lines: Sequence[TextLine], output_text: str) -> str:
    """Predict the model's HTML for a table that consists of `lines`, without the closing `</table>`."""
    rows = (
        "".join(f"<td>{_format_paragraph(cell_lines, output_text)}</td>" for cell_lines in row)
        for row in infer_table_grid(lines)
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows)


def _format_paragraph(lines: Sequence[TextLine], output_text: str) -> str:
    """Predict the model's text for `lines`. Curly double quotes are straightened unless `output_text` has one."""
    text = normalize_paragraph("\n".join("".join(map(_format_span, line.spans)).strip() for line in lines))
    if "“" in text and "“" not in output_text:
        text = text.translate(_STRAIGHT_QUOTES_TABLE)
    return _DOT_LEADER_PATTERN.sub("....", _BULLET_PATTERN.sub("- ", text))


def _format_span(span: TextSpan) -> str:
    """Predict the model's text for the text layer `span`, for a draft. A subscript or superscript is inline LaTeX."""
    return rf"\({span.script}{{{span.text.strip()}}}\)" if span.script and span.text.strip() else span.text
