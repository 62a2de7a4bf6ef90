"""Render blocks as GitHub-flavored Markdown, without headers, footers and margin text."""

import html
import re
from collections.abc import Callable, Sequence
from itertools import groupby

from longread.exporters import markdown_escaping
from longread.exporters.block_merging import merge_continued_blocks
from longread_backends.layout.blocks import NON_BODY_BLOCK_TYPES, Block, TableCell, build_text_grid


def to_markdown(blocks: Sequence[Block]) -> str:
    body = (block for block in blocks if block.type not in NON_BODY_BLOCK_TYPES and (block.text.strip() or block.image))
    groups = groupby(merge_continued_blocks(body), lambda block: block.type in ("list_item", "checkbox"))
    return "\n\n".join(
        _render_list(list(group)) if is_list else "\n\n".join(map(_render_block, group)) for is_list, group in groups
    )


def _render_block(block: Block) -> str:
    """Return the Markdown for one block that is not a list item."""
    match block.type:
        case "title" | "heading":
            text = re.sub(r"(?<!\S)(?=#+$)", r"\\", markdown_escaping.escape_inline_text(block.text))
            return f"{'#' * min(6, 1 + (block.level or 0))} {text}"
        case "figure" if block.image:
            return f"![Figure]({block.image})\n\n{markdown_escaping.escape_paragraph(block.text)}".rstrip()
        case "formula":
            return f"$${markdown_escaping.escape_latex(block.text)}$$"
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
            return f"{fence}{block.language or ''}\n{block.text}\n{fence}"
        case "table" if block.cells:
            has_spans = any(cell.rows > 1 or cell.columns > 1 for cell in block.cells)
            return render_html_table(block.cells) if has_spans else render_pipe_table(block.cells)
    return markdown_escaping.escape_paragraph(block.text)


def _render_list(items: Sequence[Block]) -> str:
    """Return a Markdown list, in which each item is indented by its ancestors' marker widths."""
    lines = []
    marker_widths: list[int] = []  # of the previous item and its ancestors
    for item in items:
        marker = f"{item.marker or '-'} "
        checkbox = {None: "", True: "[x] ", False: "[ ] "}[item.selected]
        parent_widths = marker_widths[: (item.level or 1) - 1]
        if len(parent_widths) == len(marker_widths) > 0 and item.marker and item.marker[:-1] != "1":
            lines.append("")  # only a list that starts at 1 may follow its parent's text directly
        lines.append(" " * sum(parent_widths) + marker + checkbox + markdown_escaping.escape_paragraph(item.text))
        marker_widths = [*parent_widths, len(marker)]
    return "\n".join(lines)


def render_pipe_table(cells: tuple[TableCell, ...]) -> str:
    """Return a pipe table whose first row is the header. Spans are not represented."""
    header_row, *rows = ([markdown_escaping.escape_table_cell(text) for text in row] for row in build_text_grid(cells))
    return "\n".join(f"| {' | '.join(row)} |" for row in (header_row, ["---"] * len(header_row), *rows))


def _escape_html_text(text: str) -> str:
    return html.escape(" ".join(text.split()), quote=False)


def render_html_table(cells: tuple[TableCell, ...], render_cell_text: Callable[[str], str] = _escape_html_text) -> str:
    rows = [""] * len(build_text_grid(cells))
    for cell in cells:
        tag = "th" if cell.header else "td"
        span_attributes = "".join(
            f' {name}="{n}"' for name, n in (("rowspan", cell.rows), ("colspan", cell.columns)) if n > 1
        )
        rows[cell.row] += f"<{tag}{span_attributes}>{render_cell_text(cell.text)}</{tag}>"
    return "\n".join(["<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"])
