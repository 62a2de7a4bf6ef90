"""Export a document in any format. HTML takes its figures from the input file, and a PDF its pages."""

import asyncio
import errno
import io
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import IO

from longread.common.errors import DiskError, InputError
from longread.common.formats import FormatName
from longread.common.offload import ThreadOffloader
from longread.common.result import Document, Page
from longread.common.temp_directories import create_temp_directory
from longread.documents.input_document import InputDocument
from longread.exporters.html import to_html
from longread.exporters.json import to_json
from longread.exporters.text import to_text
from longread.workers.messages import CropFigure, OverlayTextLayer
from longread.workers.pool import RenderPool
from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import BoundingBox, compute_area, rotate_box, to_relative_box
from longread_backends.models.image_processor import scale_to_longest_edge

type InputDocumentOpener = Callable[[], AbstractAsyncContextManager[InputDocument]]  # called only if it is needed

_FIGURE_PAGE_SIDE_PIXELS = 2200  # figures are cropped at the scale of a page with this longer side
_OVERLAY_BATCH_PAGE_COUNT = 32  # per worker request, which must end within the worker's timeout
_DISK_FULL_FREE_BYTES = 2**20  # with less free space, a failed write counts as a full disk
_TEXT_EXPORTERS: Mapping[FormatName, Callable[[Document], str]] = {
    "markdown": lambda document: document.markdown + "\n",
    "json": lambda document: to_json(document) + "\n",
    "text": to_text,
    "html": to_html,
}


@dataclass(frozen=True)
class DocumentExporter:
    worker_pool: RenderPool
    offload: ThreadOffloader

    async def export(
        self, document: Document, format: FormatName, open_input_document: InputDocumentOpener
    ) -> IO[bytes]:
        """Return `document` in `format`, as an open binary file that the caller closes."""
        if format == "pdf":
            async with open_input_document() as input_document:
                return await self._export_searchable_pdf(document.pages, input_document)
        if format == "html":
            document = replace(document, pages=await self.embed_figure_images(document.pages, open_input_document))
        return io.BytesIO(await self.offload(lambda: _TEXT_EXPORTERS[format](document).encode()))

    async def embed_figure_images(
        self, pages: Sequence[Page], open_input_document: InputDocumentOpener
    ) -> tuple[Page, ...]:
        """Return `pages` with a data URL in each figure block, except where the figure cannot be rendered."""
        figures = [(page, block) for page in pages for block in page.blocks if _lacks_image(block)]
        if not figures:
            return tuple(pages)
        async with open_input_document() as input_document:
            # Opening the file first makes a wrong password an error, and not a document without images.
            await self.worker_pool.count_pages(input_document)
            responses = await self.worker_pool.execute_requests(
                _build_crop_request(input_document, page, block) for page, block in figures
            )
        images_by_block_id = {
            id(block): data_url
            for (_, block), data_url in zip(figures, responses, strict=True)
            if not isinstance(data_url, InputError)
        }

        def add_image(block: Block) -> Block:
            return replace(block, image=images_by_block_id[id(block)]) if id(block) in images_by_block_id else block

        return tuple(replace(page, blocks=tuple(map(add_image, page.blocks))) for page in pages)

    async def _export_searchable_pdf(self, pages: Sequence[Page], input_document: InputDocument) -> IO[bytes]:
        """Return `input_document` with an invisible text layer from `pages`, as an open, unlinked file."""
        page_count = await self.worker_pool.count_pages(input_document)
        pages_by_number = {page.number: page for page in pages}
        if max(pages_by_number, default=0) > page_count:
            raise InputError("The file is not the one that was read; it has fewer pages.")
        try:
            with create_temp_directory() as temp_directory:
                output_path = temp_directory / "result"
                last_page_number = 0
                while last_page_number < page_count:
                    page_numbers = range(
                        last_page_number + 1, min(last_page_number + _OVERLAY_BATCH_PAGE_COUNT, page_count) + 1
                    )
                    batch_pages = tuple(pages_by_number[number] for number in page_numbers if number in pages_by_number)
                    last_page_number = await self._overlay_batch(
                        OverlayTextLayer(input_document, output_path, page_numbers, batch_pages)
                    )
                return await asyncio.to_thread(output_path.open, "rb")
        except OSError as error:
            raise DiskError(error) from error

    async def _overlay_batch(self, request: OverlayTextLayer) -> int:
        """Run `request` on a worker, and return the last page number that it finished.

        MuPDF's errors do not distinguish a full disk from a bad file, so the free space decides which is raised.
        """
        try:
            last_page_number: int = await self.worker_pool.execute_request(request)
        except InputError as error:
            if shutil.disk_usage(request.output_path.parent).free < _DISK_FULL_FREE_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
        return last_page_number


def _lacks_image(block: Block) -> bool:
    return block.type == "figure" and not block.image and bool(block.box and compute_area(block.box))


def _build_crop_request(input_document: InputDocument, page: Page, block: Block) -> CropFigure:
    """Return the worker request for the upright image of the figure `block`."""
    assert block.box
    quarter_turns = page.rotation // 90
    width = block.box.right - block.box.left
    height = block.box.bottom - block.box.top
    if quarter_turns % 2:
        width, height = height, width
    longest_edge = _FIGURE_PAGE_SIDE_PIXELS * max(width, height) / max(page.width, page.height)
    relative_box = to_relative_box(block.box, BoundingBox(0, 0, page.width, page.height))
    size = scale_to_longest_edge(width, height, longest_edge)
    return CropFigure(input_document, page.number, quarter_turns, rotate_box(relative_box, quarter_turns), size)
