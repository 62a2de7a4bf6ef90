"""The /jobs routes: submit a document for background processing, follow its progress, and fetch its results."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from functools import partial
from typing import Annotated
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Form, Header, Path, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from longread.api.authentication import AuthenticatedOwner
from longread.api.body_parsing import BoundedBodyRoute, get_upload_filename
from longread.api.errors import JobNotDoneError, NotReadyError
from longread.api.ocr import DocumentForm, create_result_response
from longread.api.responses import UNTRUSTED_CONTENT_HEADERS, DeferredResponse, EventStreamResponse, encode_sse_event
from longread.common.formats import FormatName
from longread.common.result import Document, Page
from longread.exporters.json import to_json
from longread.jobs.job import UNFINISHED_STATUSES, Job, JobOptions, JobStatus
from longread.jobs.service import JobService

_POLL_INTERVAL_SECONDS = 0.25  # Event streams poll the database, because another front end may be running the job.

PageNumberPathParam = Annotated[int, Path(ge=1, lt=2**31)]


class JobListQuery(BaseModel):
    """The status filter and the pagination of a job list."""

    model_config = ConfigDict(extra="forbid")

    status: JobStatus | None = None
    after: str | None = Field(None, pattern="^[0-9a-f]{32}$", description="The last id of the previous page")
    limit: int = Field(100, gt=0, le=1000)


class JobListResponse(BaseModel):
    """One page of jobs, newest first."""

    data: list[Job]
    has_more: bool


class ResultQuery(BaseModel):
    """The options for downloading a job's result."""

    model_config = ConfigDict(extra="forbid")

    format: FormatName | None = Field(None, description="Defaults to the job's format")
    partial: bool = Field(False, description="Return the finished pages of a job that is not done")


async def _decode_password_header(
    longread_password: Annotated[str | None, Header(description="Percent-encoded")] = None,
) -> str | None:
    """Return the PDF password from the `Longread-Password` header, if there is one."""
    return longread_password and unquote(longread_password)


PasswordHeader = Annotated[str | None, Depends(_decode_password_header)]


def create_jobs_router(job_service: JobService) -> APIRouter:
    """Return the routes that submit, list, inspect, cancel and delete jobs."""
    router = APIRouter(prefix="/jobs", tags=["Jobs"], route_class=BoundedBodyRoute)

    @router.post("", status_code=202)
    async def submit_job(
        form: Annotated[DocumentForm, Form(media_type="multipart/form-data")],
        owner: AuthenticatedOwner,
        response: Response,
    ) -> Job:
        """Queue a document for background processing. An accepted job survives a server restart or crash."""
        job_options = JobOptions(get_upload_filename(form.file), **form.model_dump(exclude={"file", "password"}))
        job = await job_service.submit_job(owner, form.file.file, job_options, form.password)
        response.headers["location"] = f"/jobs/{job.id}"
        return job

    @router.get("")
    async def list_jobs(query: Annotated[JobListQuery, Query()], owner: AuthenticatedOwner) -> JobListResponse:
        """List the jobs of this API key, newest first."""
        rows = await job_service.job_store.list_job_rows(owner, query.status, query.after, query.limit + 1)
        return JobListResponse(data=[*map(Job.from_row, rows[: query.limit])], has_more=len(rows) > query.limit)

    @router.get("/{id}")
    async def get_job(id: str, owner: AuthenticatedOwner) -> Job:
        return await _fetch_job(job_service, owner, id)

    @router.post("/{id}/cancel")
    async def cancel_job(id: str, owner: AuthenticatedOwner) -> Job:
        """Cancel a job, and keep its finished pages. A job that has already ended is unchanged."""
        job = await _fetch_job(job_service, owner, id)
        await job_service.cancel_job(job.id)
        return await _fetch_job(job_service, owner, id)

    @router.delete("/{id}")
    async def delete_job(id: str, owner: AuthenticatedOwner) -> Job:
        """Cancel a job that is unfinished, or erase one that has ended."""
        job = await _fetch_job(job_service, owner, id)
        if job.status in UNFINISHED_STATUSES:
            return await cancel_job(id, owner)
        await job_service.job_store.expire_job(id)
        return job

    return router


def create_job_results_router(job_service: JobService, keep_alive_seconds: float) -> APIRouter:
    """Return the routes that serve a job's result, events and pages."""
    router = APIRouter(prefix="/jobs/{id}", tags=["Jobs"])

    @router.get("/result", response_model=Document)
    async def get_job_result(
        id: str, query: Annotated[ResultQuery, Query()], owner: AuthenticatedOwner, password: PasswordHeader
    ) -> Response:
        """Return the job's document. The status is 409 if the job is not done, unless `partial` is true."""
        job = await _fetch_job(job_service, owner, id)
        if job.status != "done" and not query.partial:
            cause = f" {job.error.message}" if job.error else ""
            raise JobNotDoneError(f"The job's status is {job.status}; partial=true gives its pages so far.{cause}")
        return DeferredResponse(partial(_export_result, job_service, owner, job, query.format or job.format, password))

    @router.get("/events", response_class=Response)
    async def stream_job_events(
        id: str, owner: AuthenticatedOwner, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
    ) -> Response:
        """Stream server-sent events: `job` when the job changes, `page` for each finished page, and finally `end`."""
        return EventStreamResponse(_poll_job_events(job_service, owner, id, last_event_id), keep_alive_seconds)

    @router.get("/pages/{number}", response_model=Page)
    async def get_page(id: str, number: PageNumberPathParam, owner: AuthenticatedOwner) -> Response:
        """Return a finished page as JSON. Page numbers start at 1."""
        job = await _fetch_job(job_service, owner, id)
        return Response(await job_service.job_store.get_page_json(job.id, number), media_type="application/json")

    @router.get("/pages/{number}/image", response_class=Response)
    async def get_page_image(
        id: str, number: PageNumberPathParam, owner: AuthenticatedOwner, password: PasswordHeader
    ) -> Response:
        """Return a finished page as a JPEG image."""
        job = await _fetch_job(job_service, owner, id)
        image = await job_service.result_exporter.render_page_image(job, number, password)
        return Response(image, 200, UNTRUSTED_CONTENT_HEADERS, "image/jpeg")

    @router.get("/pages/{number}/html", response_class=Response)
    async def get_page_html(
        id: str, number: PageNumberPathParam, owner: AuthenticatedOwner, password: PasswordHeader
    ) -> Response:
        """Return a finished page as an HTML fragment, in which each block has its index in `data-block`."""
        job = await _fetch_job(job_service, owner, id)
        html = await job_service.result_exporter.render_page_html(job, number, password)
        return Response(html, 200, UNTRUSTED_CONTENT_HEADERS, "text/html")

    return router


async def _fetch_job(job_service: JobService, owner: str, job_id: str) -> Job:
    """Read the job `job_id` from the database, or raise `NotFoundError` if `owner` has no such job."""
    return Job.from_row(await job_service.job_store.get_job_row(owner, job_id))


async def _export_result(
    job_service: JobService, owner: str, job: Job, format: FormatName, password: str | None
) -> Response:
    """Export the finished pages of `job` in `format`, and return a response that owns the exported file."""
    with ExitStack() as cleanup_on_error:
        exported_file = await job_service.result_exporter.export_document(job, format, password)
        cleanup_on_error.enter_context(exported_file)
        # Raise if the job was deleted during the export, because pages would then be missing.
        await _fetch_job(job_service, owner, job.id)
        cleanup_on_error.pop_all()
    return create_result_response(exported_file, format, job.pages_suspect, job.pages_failed)


async def _poll_job_events(
    job_service: JobService, owner: str, job_id: str, last_event_id: int
) -> AsyncGenerator[bytes, None]:
    """Yield the encoded events of `job_id` until it ends, skipping the page events up to `last_event_id`.

    The job is read before its pages, so no page is missed when it ends. Raise `NotReadyError` on shutdown.
    """
    previous_job = None
    while not job_service.has_stopped:
        job = await _fetch_job(job_service, owner, job_id)
        if job != previous_job:
            previous_job = job
            yield encode_sse_event(to_json(job), "job")
            async for event_id, page_json in job_service.job_store.iter_page_events(job_id, last_event_id):
                last_event_id = event_id
                yield encode_sse_event(page_json.decode(), "page", str(event_id))
        if job.status not in UNFINISHED_STATUSES:
            yield encode_sse_event(to_json(job), "end")
            return
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    raise NotReadyError("The server is shutting down.")
