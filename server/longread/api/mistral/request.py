"""The request schema of Mistral's OCR API."""

from typing import IO, Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from longread.api.attachments import AttachmentResolver, ImageUrl
from longread.api.body_parsing import StrictRequestModel
from longread.common.errors import UsageError

_PageIndices = Annotated[list[NonNegativeInt], Field(fail_fast=True)]
_PageRangeText = Annotated[str, Field(max_length=2**16)]


class MistralDocument(StrictRequestModel):
    """The input: exactly one of `document_url`, `image_url` and `file_id`.

    `type` is ignored, because Mistral's SDK omits it unless the caller sets it.
    """

    type: Literal["document_url", "image_url", "file"] | None = None
    document_url: str | None = None
    document_name: str | None = None
    image_url: ImageUrl | None = None
    file_id: str | None = None

    def open_file(self, attachment_resolver: AttachmentResolver) -> IO[bytes]:
        """Open the document. Raise `UsageError` unless exactly one of its three sources is set."""
        match self.document_url, self.image_url, self.file_id:
            case (str(url), None, None) | (None, ImageUrl(url=url), None):
                return attachment_resolver.open_url(url)
            case None, None, str(file_id):
                return attachment_resolver.open_stored_file(file_id)
        raise UsageError("Invalid document: give one of document_url, image_url and file_id.")


class MistralOcrRequest(StrictRequestModel):
    """A request in the format of Mistral's OCR API. `pages` are indices from 0, as a list or as text like `0,2-4`."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset({"id"})

    model: str | None = None
    document: MistralDocument
    pages: _PageIndices | _PageRangeText | None = None
    include_image_base64: bool = False
    image_limit: int | None = Field(None, ge=0)
    image_min_size: int = Field(0, ge=0)
    table_format: Literal["markdown", "html"] | None = None
    extract_header: bool = False
    extract_footer: bool = False
    include_blocks: bool = True
    confidence_scores_granularity: Literal["page", "block"] | None = None
