"""The errors that only the HTTP server raises, and the conversion of any error to a JSON response."""

from collections.abc import Mapping, Sequence

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from longread.common.errors import (
    BusyError,
    DiskError,
    InputError,
    LongreadError,
    NotFoundError,
    TooLargeError,
    UsageError,
)
from longread.common.settings import create_usage_error


class UnauthorizedError(LongreadError):
    """The API key is missing or unknown."""

    kind = "invalid_api_key"


class ForbiddenError(LongreadError):
    """A server with no API keys received a foreign `Host` or `Origin` header."""

    kind = "forbidden"


class ModelNotFoundError(NotFoundError):
    """The request names a model other than the served one."""

    kind = "model_not_found"


class JobNotDoneError(LongreadError):
    """A complete result was requested for a job whose status is not "done"."""

    kind = "not_done"


class RequestTimeoutError(LongreadError):
    """The client stopped sending the request body."""

    kind = "timeout"


class NotReadyError(LongreadError):
    """The model is not loaded, or the server is shutting down."""

    kind = "not_ready"


class InternalServerError(LongreadError):
    """An unexpected exception occurred. Its details are logged, and not sent to the client."""


_MAX_LOCATION_PART_CHARS = 80
# The first matching type decides, so a subclass precedes its base class.
_STATUS_CODE_BY_ERROR_TYPE = {
    UsageError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    RequestTimeoutError: 408,
    JobNotDoneError: 409,
    TooLargeError: 413,
    InputError: 422,
    BusyError: 429,
    InternalServerError: 500,
    LongreadError: 503,
}


class ErrorInfo(BaseModel):
    """An error's `type` and `message`, with OpenAI's `param` (the invalid field) and `code` (the type again)."""

    type: str
    message: str
    param: str | None = None
    code: str


class ErrorResponse(BaseModel):
    """The body of every error response."""

    error: ErrorInfo


def create_error_response(error: LongreadError) -> JSONResponse:
    """Return the response for `error`, with `WWW-Authenticate` on a 401 and `Retry-After` on a 429."""
    status_code = next(code for error_type, code in _STATUS_CODE_BY_ERROR_TYPE.items() if isinstance(error, error_type))
    headers = {}
    if status_code == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif isinstance(error, BusyError):
        headers["Retry-After"] = str(error.retry_after_seconds)
    return _build_json_response(status_code, error.kind, str(error), headers)


def register_exception_handlers(app: FastAPI) -> None:
    """Make `app` report FastAPI's own exceptions as an `ErrorResponse`.

    A `LongreadError` may be raised in mid-stream, so it has no handler and propagates to `RequestLogMiddleware`.
    """
    for exception_type in (RequestValidationError, HTTPException):
        app.add_exception_handler(exception_type, _handle_framework_exception)


async def _handle_framework_exception(_: Request, error: Exception) -> JSONResponse:
    """Convert `error`, a `RequestValidationError` or an `HTTPException`, to an error response."""
    if isinstance(error, RequestValidationError):
        param = _format_field_location(error.errors()[0]["loc"])
        message = str(create_usage_error(error.errors(), _format_field_location))
        return _build_json_response(400, UsageError.kind, message, param=param)
    assert isinstance(error, HTTPException)
    # FastAPI wraps an exception that is raised while it reads the body.
    if isinstance(error.__cause__, LongreadError):
        return create_error_response(error.__cause__)
    if isinstance(error.__cause__, OSError):
        return create_error_response(DiskError(error.__cause__))
    error_type = NotFoundError.kind if error.status_code == 404 else UsageError.kind
    return _build_json_response(error.status_code, error_type, f"{error.detail.rstrip('.')}.", error.headers)


def _format_field_location(location: Sequence[str | int]) -> str:
    """Return a pydantic error `location` as a dotted path, without its leading "body" or "query" if more follows."""
    return ".".join(str(part)[:_MAX_LOCATION_PART_CHARS] for part in location[1:] or location)


def _build_json_response(
    status_code: int, error_type: str, message: str, headers: Mapping[str, str] | None = None, param: str | None = None
) -> JSONResponse:
    body = ErrorResponse(error=ErrorInfo(type=error_type, message=message, param=param, code=error_type))
    return JSONResponse(body.model_dump(), status_code, headers)
