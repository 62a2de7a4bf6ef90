"""The render worker process. It isolates the server from a file that hangs or crashes a decoding library."""

import faulthandler
import gc
import os
import warnings
from pathlib import Path
from uuid import UUID

from PIL import UnidentifiedImageError

from longread.common.errors import InputError, create_file_open_error
from longread.documents import rendering
from longread.documents.image_file import ImageFile
from longread.documents.input_document import InputDocument
from longread.documents.line_detection import TextLineDetector
from longread.documents.pdf_file import PdfFile
from longread.documents.rendering import DocumentFile
from longread.workers.messages import (
    CountPages,
    CropFigure,
    DetectVisibleText,
    OverlayTextLayer,
    ReleaseDocument,
    RenderPage,
    RenderPreview,
    RenderRawPage,
    RenderRegion,
    RenderWorkerRequest,
    SummarizePage,
)
from longread_backends.ipc.worker_process import ParentConnection

_GC_THRESHOLD = 50_000  # allocations between collections. A page creates thousands of tuples and no cycles.
_WATCHDOG_MARGIN_SECONDS = 2  # after the parent's timeout


class RenderWorker:
    """Handles render requests synchronously, keeping the most recently used document open."""

    def __init__(self) -> None:
        self._open_files: dict[UUID, DocumentFile] = {}  # at most one entry
        self._detector = TextLineDetector()

    def handle_request(self, request: RenderWorkerRequest) -> object:
        """Return the response to `request`. Any exception is returned as an InputError instead of being raised."""
        try:
            return self._dispatch_request(self._get_open_file(request.input_document), request)
        except InputError as error:
            return error
        except Exception as error:  # Decoders raise arbitrary exception types.
            if isinstance(error, OSError) and error.strerror:
                return create_file_open_error(error)
            first_line, _, _ = str(error).partition("\n")
            return InputError(f"The file is damaged ({first_line or type(error).__name__}).")

    def release_document(self, document_id: UUID) -> None:
        """Close the document with `document_id`, if it is open."""
        if document_id in self._open_files:
            self._open_files.pop(document_id).close()

    def _dispatch_request(self, file: DocumentFile, request: RenderWorkerRequest) -> object:
        """Run the operation for the type of `request` on `file`, and return its result."""
        match request:
            case CountPages():
                return file.page_count or InputError("The file has no pages.")
            case SummarizePage(_, page_number, image_processor):
                return rendering.summarize_page(file, page_number, image_processor)
            case RenderRawPage(_, page_number, image_processor):
                return rendering.render_raw_page(file, page_number, image_processor)
            case RenderPage(_, page_number, image_processor, quarter_turns):
                return rendering.render_page(file, page_number, image_processor, quarter_turns, self._detector)
            case DetectVisibleText(_, page_number, quarter_turns):
                assert isinstance(file, PdfFile)
                return rendering.detect_visible_text(file, page_number, quarter_turns, self._detector)
            case RenderRegion(_, page_number, quarter_turns, box, canvas_box, canvas_size, image_processor):
                return rendering.render_region(
                    file, page_number, quarter_turns, box, canvas_box, canvas_size, image_processor
                )
            case CropFigure(_, page_number, quarter_turns, box, size):
                return rendering.encode_data_url(file.crop_page(page_number, quarter_turns, box, size))
            case RenderPreview(_, page_number, size):
                return rendering.render_preview(file, page_number, size)
            case OverlayTextLayer(input_document, output_path, page_numbers, pages):
                # Imported here because its font library is slow to import.
                from longread.exporters.searchable_pdf.overlay import write_text_overlay

                return write_text_overlay(file, input_document, output_path, page_numbers, pages)

    def _get_open_file(self, input_document: InputDocument) -> DocumentFile:
        """Return the open file of `input_document`, opening it if necessary, after closing any other document."""
        for document_id in self._open_files.keys() - {input_document.id}:
            self.release_document(document_id)
        if input_document.id not in self._open_files:
            self._open_files[input_document.id] = _open_file(input_document.path, input_document.password)
        return self._open_files[input_document.id]


def _open_file(path: Path, password: str | None) -> DocumentFile:
    """Open `path` as an image or a PDF, according to its content and not its extension."""
    if path.is_file() and not path.stat().st_size:
        raise InputError("The file is empty.")
    try:
        return ImageFile(path)
    except UnidentifiedImageError:
        return PdfFile(path, password)


def main() -> None:
    """Receive the timeout in seconds from the parent process, and then handle its messages one at a time."""
    warnings.simplefilter("ignore")  # Decoders warn about unusual metadata, which the user cannot act on.
    parent = ParentConnection()
    worker = RenderWorker()
    devnull_fd = os.open(os.devnull, os.O_WRONLY)
    gc.freeze()
    gc.set_threshold(_GC_THRESHOLD)
    timeout_seconds: float = parent.receive_message()
    while True:
        message = parent.receive_message()
        if isinstance(message, ReleaseDocument):
            worker.release_document(message.document_id)
        else:
            # The parent enforces the timeout. This watchdog, which needs no GIL, covers a parent that has died.
            faulthandler.dump_traceback_later(timeout_seconds + _WATCHDOG_MARGIN_SECONDS, exit=True, file=devnull_fd)
            response = worker.handle_request(message)
            faulthandler.cancel_dump_traceback_later()
            parent.send_message(response)


if __name__ == "__main__":
    main()
