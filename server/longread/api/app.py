"""Assemble the FastAPI application from its routers and middleware."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI

from longread.api.authentication import AuthenticationMiddleware
from longread.api.body_limits import BodyLimitMiddleware
from longread.api.errors import ErrorResponse, register_exception_handlers
from longread.api.file_store import FileStore
from longread.api.files import create_files_router
from longread.api.jobs import create_job_results_router, create_jobs_router
from longread.api.mistral import create_mistral_router
from longread.api.ocr import create_ocr_router
from longread.api.openai import create_openai_router
from longread.api.request_log import RequestLogMiddleware
from longread.api.status import create_status_router
from longread.api.viewer import create_viewer_router
from longread.common.settings import ServerSettings
from longread.jobs.service import JobService
from longread.reader.async_reader import AsyncReader
from longread.runtime.services import LoadedModel


def create_app(
    model: LoadedModel, reader: AsyncReader, file_store: FileStore, job_service: JobService, settings: ServerSettings
) -> FastAPI:
    """Return the ASGI application. The caller owns `reader`, `file_store` and `job_service`, and closes them."""
    responses: dict[int | str, dict[str, Any]] = {"default": {"model": ErrorResponse, "description": "An error"}}
    app = FastAPI(title="Longread", version=version("longread"), redoc_url=None, responses=responses)
    register_exception_handlers(app)
    app.include_router(create_ocr_router(reader, settings.keep_alive_seconds))
    app.include_router(create_jobs_router(job_service))
    app.include_router(create_job_results_router(job_service, settings.keep_alive_seconds))
    app.include_router(create_openai_router(model, reader, file_store, settings.keep_alive_seconds))
    app.include_router(create_mistral_router(model, reader, file_store))
    app.include_router(create_files_router(file_store))
    app.include_router(create_status_router(reader, settings.max_queued_pages))
    app.include_router(create_viewer_router())
    # The middleware that is added last is the outermost.
    app.add_middleware(BodyLimitMiddleware, settings, reader.page_quota)
    app.add_middleware(AuthenticationMiddleware, settings)
    app.add_middleware(RequestLogMiddleware, reader.metrics, app.openapi()["paths"])
    return app
