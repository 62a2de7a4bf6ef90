"""The /v1/files routes. Their schemas are the union of Mistral's and OpenAI's, so that both SDKs work."""

import operator
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Query, Request, Response, UploadFile
from pydantic import BaseModel, ConfigDict, Field

from longread.api.authentication import AuthenticatedOwner
from longread.api.body_parsing import BoundedBodyRoute, get_upload_filename
from longread.api.file_store import FileStore, StoredFile
from longread.api.responses import FileDownloadResponse

_SECONDS_PER_HOUR = 3600
_DEFAULT_TTL_HOURS = 24  # For a file, and for a signed URL.
_MAX_TTL_HOURS = 168


class FileUploadForm(BaseModel):
    """An upload. OpenAI's `expires_after[seconds]` takes precedence over Mistral's `expiry`."""

    model_config = ConfigDict(extra="forbid")

    file: UploadFile
    purpose: Literal["ocr", "user_data", "vision", "assistants"] = "ocr"
    visibility: Literal["workspace", "user"] = "workspace"  # Ignored: only the uploading key can see a file.
    expiry: float = Field(_DEFAULT_TTL_HOURS, gt=0, le=_MAX_TTL_HOURS, description="In hours")
    expires_after_seconds: int | None = Field(
        None, gt=0, le=_MAX_TTL_HOURS * _SECONDS_PER_HOUR, alias="expires_after[seconds]"
    )
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")


class FileListQuery(BaseModel):
    """Filters and pagination: `page` and `page_size` for Mistral, or `after` and `limit` for OpenAI."""

    model_config = ConfigDict(extra="forbid")

    page: int = Field(0, ge=0)
    page_size: int | None = Field(None, gt=0)
    limit: int = Field(10_000, gt=0)
    after: str | None = None
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None
    search: str = ""
    include_total: bool = True


class FileObject(BaseModel):
    """The metadata of an uploaded file. Times are in Unix seconds."""

    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    sample_type: str = "ocr_input"
    source: str = "upload"
    status: str = "processed"
    deleted: bool = False


class FileListResponse(BaseModel):
    """One page of files. `total` counts the matching files on all pages."""

    object: Literal["list"] = "list"
    data: list[FileObject]
    total: int | None
    has_more: bool


def create_files_router(file_store: FileStore) -> APIRouter:
    router = APIRouter(prefix="/v1/files", tags=["Files"], route_class=BoundedBodyRoute)

    @router.post("")
    async def upload_file(
        form: Annotated[FileUploadForm, Form(media_type="multipart/form-data")], owner: AuthenticatedOwner
    ) -> FileObject:
        """Store a file until it expires or the server stops."""
        filename = get_upload_filename(form.file)
        ttl_seconds = form.expires_after_seconds or form.expiry * _SECONDS_PER_HOUR
        return _to_file_object(await file_store.add_file(owner, form.file.file, filename, form.purpose, ttl_seconds))

    @router.get("")
    async def list_files(query: Annotated[FileListQuery, Query()], owner: AuthenticatedOwner) -> FileListResponse:
        """List the files that this API key uploaded, by default newest first."""
        return _paginate_files(file_store.list_files(owner), query)

    @router.get("/{id}")
    async def get_file(id: str, owner: AuthenticatedOwner) -> FileObject:
        """Return a file's metadata."""
        return _to_file_object(file_store.get_file(owner, id))

    @router.delete("/{id}")
    async def delete_file(id: str, owner: AuthenticatedOwner) -> FileObject:
        stored_file = file_store.get_file(owner, id)
        file_store.delete_file(stored_file)
        return _to_file_object(stored_file, deleted=True)

    @router.get("/{id}/content", response_class=Response)
    async def get_file_content(id: str, owner: AuthenticatedOwner) -> Response:
        return _create_download_response(file_store.get_file(owner, id))

    @router.get("/{id}/url")
    async def create_signed_url(
        request: Request,
        id: str,
        owner: AuthenticatedOwner,
        expiry: Annotated[float, Query(gt=0, le=_MAX_TTL_HOURS)] = _DEFAULT_TTL_HOURS,
    ) -> dict[str, str]:
        """Return a URL that downloads the file without an API key, and is valid for `expiry` hours."""
        token = file_store.create_download_token(file_store.get_file(owner, id), expiry * _SECONDS_PER_HOUR)
        return {"url": f"{request.url_for(download_file.__name__, id=id)}?token={token}"}

    @router.get("/{id}/download", response_class=Response)
    async def download_file(id: str, token: str) -> Response:
        """Return a file's content. The `token` of a signed URL replaces the API key."""
        return _create_download_response(file_store.get_file_by_token(id, token))

    return router


def _to_file_object(stored_file: StoredFile, *, deleted: bool = False) -> FileObject:
    return FileObject(
        id=stored_file.id,
        bytes=stored_file.size_bytes,
        created_at=stored_file.created_at,
        expires_at=stored_file.expires_at,
        filename=stored_file.filename,
        purpose=stored_file.purpose,
        deleted=deleted,
    )


def _paginate_files(files: list[StoredFile], query: FileListQuery) -> FileListResponse:
    """Filter and sort `files`, and return the page that follows the ID `query.after`, or else page `query.page`."""
    search_text = query.search.lower()
    matches = [file for file in files if query.purpose in (None, file.purpose) and search_text in file.filename.lower()]
    is_descending = query.order == "desc"
    matches.sort(key=lambda file: file.id, reverse=is_descending)
    page_size = query.page_size or query.limit
    if query.after:
        is_after = operator.lt if is_descending else operator.gt
        start_index = sum(not is_after(file.id, query.after) for file in matches)
    else:
        start_index = query.page * page_size
    end_index = start_index + page_size
    return FileListResponse(
        data=[_to_file_object(file) for file in matches[start_index:end_index]],
        total=len(matches) if query.include_total else None,
        has_more=end_index < len(matches),
    )


def _create_download_response(stored_file: StoredFile) -> Response:
    """Return `stored_file` as an opaque attachment, never with its own media type, which a browser might execute."""
    return FileDownloadResponse(
        stored_file.path.open("rb"), "application/octet-stream", {"content-disposition": "attachment"}
    )
