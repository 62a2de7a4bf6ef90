"""Serve the web viewer's static files. They contain no user data, so they need no API key."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response

from longread.common.errors import NotFoundError

_MEDIA_TYPE_BY_SUFFIX = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC_FILE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' blob: data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


def create_viewer_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    content_by_name = {file.name: file.read_bytes() for file in files("longread").joinpath("web").iterdir()}

    @router.get("/web/{name}")
    async def get_static_file(name: str) -> Response:
        if name not in content_by_name:
            raise NotFoundError("The viewer has no such file.")
        return Response(
            content_by_name[name], 200, _STATIC_FILE_HEADERS, _MEDIA_TYPE_BY_SUFFIX.get(PurePath(name).suffix)
        )

    @router.get("/")
    async def get_index_page() -> Response:
        return await get_static_file("index.html")

    return router
