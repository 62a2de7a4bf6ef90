"""granite-docling's output markup, which the draft proposer uses to predict output from a text layer."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, repeat

from longread_backends.layout.formulas import predict_latex
from longread_backends.layout.line_tables import infer_table_grid
from longread_backends.layout.paragraphs import BlockRole
from longread_backends.layout.text_lines import TextLine
from longread_backends.models.granite_docling import doctags, otsl
from longread_backends.models.granite_docling.text_formatting import format_cell_text, format_paragraph
from longread_backends.protocol.markup import BlockHeader, OutputMarkup

_LABELS_BY_ROLE: Mapping[BlockRole, str] = {
    "text": "text",
    "heading": "section_header_level_1",
    "list_item": "list_item",
    "caption": "caption",
    "formula": "formula",
    "table": "otsl",
    "figure": "picture",
    "header": "page_header",
    "footer": "page_footer",
}
_ROLES_BY_LABEL = {label: role for role, label in _LABELS_BY_ROLE.items()}
_CAPTION_PARENT_LABELS = ("picture", "otsl")  # A caption is nested inside these elements.

_TAG_PATTERN = re.compile(r"</?\w+>")
_HEADER_PATTERN = re.compile(r"<(\w+)>" + r"<loc_(\d{1,3})>" * 4)
_PARTIAL_HEADER_PATTERN = re.compile(r"<(\w+)>((?:<loc_\d{1,3}>){0,3}(?:<(?:loc(?:_\d{0,3})?)?)?)\Z")
_MAX_PARTIAL_HEADER_CHARACTERS = 64


class DocTagsMarkup(OutputMarkup):
    """DocTags markup: each block is an element with four `<loc_N>` tags, and tables use OTSL."""

    grid_size = doctags.GRID_SIZE, doctags.GRID_SIZE
    header_pattern = _HEADER_PATTERN
    labels_by_role = _LABELS_BY_ROLE
    roles_by_label = _ROLES_BY_LABEL
    table_tags = otsl.TABLE_TAGS
    ignored_text_pattern = re.compile(
        "|".join(sorted(otsl.TABLE_TAGS))
        + r"|\\(?:frac|left(?= )|right(?= )|math\w\w+|text|quad|[,;! ])(?![a-z])|<_\w+_>|\\?[{}]|[$^_&]"
    )

    def find_partial_header(self, text: str) -> BlockHeader | None:
        match = _PARTIAL_HEADER_PATTERN.search(text, max(0, len(text) - _MAX_PARTIAL_HEADER_CHARACTERS))
        if match is None or match[1] not in doctags.BLOCK_TYPES_BY_LABEL:
            return None
        return BlockHeader(match[1], tuple(map(int, re.findall(r"\d+", match[2]))), *match.span())

    def strip_markup(self, text: str) -> str:
        return _TAG_PATTERN.sub(" ", self.ignored_text_pattern.sub(" ", text))

    def format_header(self, label: str, coordinates: Sequence[int]) -> list[str]:
        left, top, right, bottom = map(str, coordinates)
        return [f"<{label}><loc_", left, "><loc_", top, "><loc_", right, "><loc_", bottom, ">"]

    def format_body(self, label: str, lines: Sequence[TextLine], output_text: str) -> str:
        match label:
            case "picture":
                return ""
            case "formula":
                return predict_latex(lines)
            case "code":
                return "<_unknown_>" + "\n".join(line.text.rstrip() for line in lines)
            case "otsl":
                return _format_table(lines, output_text)
        return format_paragraph(lines, output_text)

    def get_block_terminator(self, label: str) -> str:
        return f"</{label}>"

    def format_separator(self, previous_labels: Sequence[str], next_label: str | None) -> str:
        *_, second_last_label, last_label = "", "", *previous_labels
        if next_label == "caption" and last_label in _CAPTION_PARENT_LABELS:
            return ""
        text = f"</{last_label}>" if last_label else "<doctag>"
        if last_label == "caption" and second_last_label in _CAPTION_PARENT_LABELS:
            text += f"</{second_last_label}>"
        if last_label:
            text += "\n"
        if (last_label == "list_item") != (next_label == "list_item"):
            text += "</unordered_list>\n" if last_label == "list_item" else "<unordered_list>"
        return text if next_label else text + "</doctag><|end_of_text|>"


def _format_table(lines: Sequence[TextLine], output_text: str) -> str:
    """Predict the model's OTSL for a table that consists of `lines`.

    If `output_text` ends inside a table, the prediction uses that table's header tags, and drops empty cells from rows
    that are wider than its last complete row.
    """
    table_start = output_text.rfind("<otsl>")
    generated_table = output_text[table_start:] if table_start > output_text.rfind("</otsl>") else ""
    last_row_tags = _find_last_row_tags(generated_table)
    column_count = len(last_row_tags)
    first_row_tag = "<fcel>" if "<fcel>" in generated_table and "<ched>" not in generated_table else "<ched>"
    first_column_tag = "<rhed>" if last_row_tags[:1] == ["<rhed>"] else "<fcel>"
    parts = []
    for row_index, row in enumerate(infer_table_grid(lines)):
        cells = [format_cell_text(cell_lines, output_text) for cell_lines in row]
        while column_count and len(cells) > column_count and "" in cells[1:]:
            del cells[cells.index("", 1)]
        tags = chain([first_column_tag], repeat("<fcel>")) if row_index else repeat(first_row_tag)
        parts += [tag + cell if cell else "<ecel>" for tag, cell in zip(tags, cells, strict=False)]
        parts.append("<nl>")
    return "".join(parts)


def _find_last_row_tags(table_text: str) -> list[str]:
    """Return the cell tags of the last complete row of the OTSL `table_text`, or an empty list if there is none."""
    *complete_rows, _ = table_text.split("<nl>")
    last_row = complete_rows[-1] if complete_rows else ""
    return _TAG_PATTERN.findall(last_row[last_row.rfind("<loc_") + 1 :])  # The first row starts with the header.
