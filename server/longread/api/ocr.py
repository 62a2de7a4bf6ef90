"""POST /ocr: read an uploaded document, and return its result in one response or as a stream of pages."""

from collections.abc import AsyncGenerator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import IO, Annotated

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import ConfigDict

from longread.api.authentication import AuthenticatedOwner
from longread.api.body_parsing import BoundedBodyRoute
from longread.api.responses import DeferredResponse, EventStreamResponse, FileDownloadResponse, encode_sse_event
from longread.common.errors import UsageError
from longread.common.formats import OUTPUT_FORMATS, FormatName
from longread.common.result import Document
from longread.common.settings import DocumentOptions
from longread.exporters.json import to_json
from longread.pipeline.document_pipeline import DocumentPipeline
from longread.reader.async_reader import AsyncReader


class DocumentForm(DocumentOptions):
    """A PDF or an image, the options for reading it, and the output format."""

    model_config = ConfigDict(extra="forbid")

    file: UploadFile
    format: FormatName = "json"


class OcrForm(DocumentForm):
    """A PDF or an image, the options for reading it, the output format, and whether to stream the pages."""

    stream: bool = False


def create_ocr_router(reader: AsyncReader, keep_alive_seconds: float) -> APIRouter:
    router = APIRouter(tags=["Longread"], route_class=BoundedBodyRoute)

    @router.post("/ocr", response_model=Document)
    async def read_document(
        form: Annotated[OcrForm, Form(media_type="multipart/form-data")], owner: AuthenticatedOwner
    ) -> Response:
        """Read a PDF or an image. With `stream`, each page is a server-sent `page` event, and `done` is the last."""
        if form.stream and form.format != "json":
            raise UsageError("A stream's pages are always JSON, each with its Markdown; leave out the format.")
        if form.stream:
            return EventStreamResponse(_stream_page_events(reader, form, owner), keep_alive_seconds)
        return DeferredResponse(partial(_read_and_export, reader, form, owner))

    return router


def _open_pipeline(reader: AsyncReader, form: OcrForm, owner: str) -> AbstractAsyncContextManager[DocumentPipeline]:
    """Return a context manager that runs the pipeline on the upload in `form`, and cancels it on exit."""
    return reader.open_pipeline(form.file.file, owner=owner, **form.to_reader_options())


async def _stream_page_events(reader: AsyncReader, form: OcrForm, owner: str) -> AsyncGenerator[bytes, None]:
    """Read the upload in `form`, and yield an encoded `page` event for each page in order, then a `done` event."""
    async with _open_pipeline(reader, form, owner) as pipeline:
        yield b""  # The document is accepted, so send the response headers now.
        async for page in pipeline:
            yield encode_sse_event(to_json(page), "page")
    yield encode_sse_event(to_json({"model": pipeline.model_name, "usage": pipeline.usage}), "done")


async def _read_and_export(reader: AsyncReader, form: OcrForm, owner: str) -> Response:
    """Read the whole upload in `form`, and return a response with the document exported in `form.format`."""
    async with _open_pipeline(reader, form, owner) as pipeline:
        document = await pipeline.collect_document()
        exported_file = await pipeline.export(document, form.format)
    statuses = [page.status for page in document.pages]
    return create_result_response(exported_file, form.format, statuses.count("suspect"), statuses.count("failed"))


def create_result_response(
    exported_file: IO[bytes], format: FormatName, suspect_page_count: int, failed_page_count: int
) -> Response:
    """Return a response that sends and then closes `exported_file`.

    Most formats cannot represent a page's status, so headers carry the counts of suspect and failed pages.
    """
    headers = {"Longread-Suspect-Pages": str(suspect_page_count), "Longread-Failed-Pages": str(failed_page_count)}
    return FileDownloadResponse(exported_file, OUTPUT_FORMATS[format].media_type, headers)
