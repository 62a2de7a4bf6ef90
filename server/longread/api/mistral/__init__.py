"""POST /v1/ocr, compatible with Mistral's OCR API."""

from contextlib import ExitStack
from functools import partial

from fastapi import APIRouter, Response

from longread.api.attachments import AttachmentResolver
from longread.api.authentication import AuthenticatedOwner
from longread.api.body_parsing import BoundedBodyRoute, check_model_name
from longread.api.file_store import FileStore
from longread.api.mistral.pages import MistralPageSerializer
from longread.api.mistral.request import MistralOcrRequest
from longread.api.responses import DeferredResponse
from longread.common.errors import InputError
from longread.documents.page_range import PageRange
from longread.exporters.json import to_json
from longread.reader.async_reader import AsyncReader
from longread.runtime.services import LoadedModel
from longread_backends.protocol.errors import BackendError


def create_mistral_router(model: LoadedModel, reader: AsyncReader, file_store: FileStore) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["Mistral"], route_class=BoundedBodyRoute)

    async def read_and_serialize(body: MistralOcrRequest, owner: str) -> Response:
        """Read the document in `body`, and return Mistral's JSON response. Raise if every page failed."""
        page_range = PageRange.from_selection(body.pages or None, index_base=0)
        with ExitStack() as exit_stack:
            file = body.document.open_file(AttachmentResolver(file_store, owner, exit_stack))
            async with reader.open_pipeline(
                file, pages=page_range, figures=body.include_image_base64, owner=owner
            ) as pipeline:
                pages = [page async for page in pipeline]
            size_bytes = file.tell()
        if all(page.status == "failed" for page in pages):  # Mistral's clients ignore a page's `status`.
            error_type = BackendError if any(page.width for page in pages) else InputError
            raise error_type(pages[0].reason)
        usage = {"pages_processed": len(pages), "doc_size_bytes": size_bytes}
        metadata = {"model": model.name, "document_annotation": None, "usage_info": usage}
        serializer = MistralPageSerializer(body)
        content = await reader.offload(lambda: to_json({"pages": [*map(serializer.serialize_page, pages)]} | metadata))
        return Response(content, media_type="application/json")

    @router.post("/ocr")
    async def process_ocr(body: MistralOcrRequest, owner: AuthenticatedOwner) -> Response:
        """Read a document. Pages are checked and repaired as by `POST /ocr`, and also have `status` and `reason`."""
        is_mistral_model = "mistral-ocr" in (body.model or "").lower()
        if not is_mistral_model:
            check_model_name(body.model, model)
        return DeferredResponse(partial(read_and_serialize, body, owner))

    return router
