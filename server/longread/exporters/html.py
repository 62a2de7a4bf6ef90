"""Render blocks as HTML. A page's blocks carry their index, by which the viewer pairs each with its box."""

import re
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby

from longread.common.result import Document, Page
from longread.exporters.document_assembly import assemble_blocks
from longread.exporters.markdown import render_html_table
from longread.exporters.markdown_escaping import split_inline_math
from longread.exporters.mathml import render_mathml
from longread_backends.layout.blocks import Block

IndexedBlock = tuple[int | None, Block]

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_IMAGE_DATA_URL_PATTERN = re.compile(r"data:image/(?:png|jpeg);base64,[\w+/=]+")


def to_html(document: Document) -> str:
    """Return `document` as one self-contained HTML file, which ends with a list of its suspect and failed pages."""
    blocks = assemble_blocks(document.pages)
    title = next((block.text for block in blocks if block.type in ("title", "heading")), "Document")
    problem_items = [
        f"<li>Page {page.number} ({page.status}): {escape(page.reason)}</li>" for page in document.pages if page.reason
    ]
    return "\n".join(
        [
            '<!doctype html>\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(title[:200])}</title>",
            f"<style>\n{files('longread').joinpath('web/document.css').read_text('utf-8')}</style>",
            '<main class="document whole">',
            *_render_blocks((None, block) for block in blocks),
            *(["<aside><ul>", *problem_items, "</ul></aside>"] if problem_items else []),
            "</main>\n",
        ]
    )


def render_page_html(page: Page) -> str:
    """Return an HTML fragment with every block of `page`, including headers and footers."""
    return "\n".join(_render_blocks(enumerate(page.blocks)))


def _render_blocks(blocks: Iterable[IndexedBlock]) -> Iterator[str]:
    """Yield one element for each block, or for each run of list items."""
    for is_list, group in groupby(blocks, lambda pair: pair[1].type in ("list_item", "checkbox")):
        if is_list:
            yield _render_list(list(group))
        else:
            yield from (_render_block(index, block) for index, block in group)


def _render_block(index: int | None, block: Block) -> str:
    tag, content = _render_tag_and_content(block)
    return f"<{tag}{_render_attributes(index, block)}>{content}</{tag}>"


def _render_attributes(index: int | None, block: Block) -> str:
    return f' class="{block.type}" dir="auto"' + ("" if index is None else f' data-block="{index}"')


def _render_tag_and_content(block: Block) -> tuple[str, str]:
    """Return the tag name and the inner HTML for `block`."""
    match block.type:
        case "title" | "heading":
            return f"h{min(6, 1 + (block.level or 0))}", _render_inline_text(block.text)
        case "figure":
            image = (
                f'<img src="{block.image}" alt="Figure">'
                if _IMAGE_DATA_URL_PATTERN.fullmatch(block.image or "")
                else ""
            )
            return "figure", image + (
                f"<figcaption>{_render_inline_text(block.text)}</figcaption>" if block.text else ""
            )
        case "formula":
            return "div", render_mathml(block.text, display=True)
        case "code":
            return "pre", f"<code>{escape(block.text)}</code>"
        case "table" if block.cells:
            return "div", render_html_table(block.cells, _render_inline_text)
    return "p", _render_inline_text(block.text)


def _render_list(items: Sequence[IndexedBlock]) -> str:
    """Return nested `<ul>` lists. Each item shows its own marker, which a browser's numbering might not match."""
    parts = []
    depth = 0
    for index, item in items:
        level = min(item.level or 1, depth + 1)
        parts.append("<ul>" if level > depth else "</li>" + "</ul></li>" * (depth - level))
        marker = item.marker or {None: "•", True: "☑", False: "☐"}[item.selected]
        marker_html = f'<span class="marker">{escape(marker)}</span>'
        parts.append(f"<li{_render_attributes(index, item)}>{marker_html} {_render_inline_text(item.text)}")
        depth = level
    return "".join(parts) + "</li></ul>" * depth


def _render_inline_text(text: str) -> str:
    """Return `text` escaped, with its inline math as MathML."""
    parts = enumerate(split_inline_math(text))
    return "".join(
        render_mathml(part, display=False) if index % 2 else escape(part, quote=False) for index, part in parts
    )
