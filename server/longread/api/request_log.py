"""Assign each request an ID, record it in the log and the metrics, and turn its exceptions into error responses."""

import asyncio
import logging
import math
import re
import secrets
import time
from collections.abc import Container
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longread.api.errors import InternalServerError, NotReadyError, create_error_response
from longread.api.responses import encode_sse_event
from longread.common.errors import LongreadError
from longread.common.metrics import Metrics
from longread_backends.protocol.errors import format_redacted_traceback

logger = logging.getLogger(__name__)

_REQUEST_ID = ContextVar("request_id", default="-")
_VALID_REQUEST_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_PROBE_PATHS = ("/health", "/ready", "/metrics")  # Logged at DEBUG level.
_CLIENT_CLOSED_REQUEST_STATUS = 499  # Only logged and counted, never sent.
_ERROR_SEND_TIMEOUT_SECONDS = 1  # The client may not be reading.


def add_request_id(record: logging.LogRecord) -> bool:
    """Set `record.request_id` to the current request's ID, or "-". This is a logging filter that keeps every record."""
    record.request_id = _REQUEST_ID.get()
    return True


@dataclass(frozen=True)
class RequestLogMiddleware:
    """The application's outermost middleware. It reuses a valid `X-Request-ID`, and otherwise generates an ID."""

    app: ASGIApp
    metrics: Metrics
    route_paths: Container[str]  # Labels a request that was rejected before routing.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client_request_id = Headers(scope=scope).get("x-request-id", "")
        start_time = time.perf_counter()
        _REQUEST_ID.set(client_request_id if _VALID_REQUEST_ID.fullmatch(client_request_id) else secrets.token_hex(8))
        tracker = _ResponseTracker(scope, receive, send)
        try:
            await self.app(scope, tracker.receive_message, tracker.send_message)
        except LongreadError as error:
            await tracker.send_error(error)
        except asyncio.CancelledError:  # Only a server shutdown cancels a request's task.
            await tracker.send_error(NotReadyError("The server is shutting down."))
        except Exception as error:
            logger.error("A request failed with an unhandled exception\n%s", format_redacted_traceback(error))
            await tracker.send_error(InternalServerError("The server failed; its log has the cause."))
        # Record the route template, not the URL: the path is arbitrary input, and the query may hold a signed token.
        route = getattr(scope.get("route"), "path", scope["path"] if scope["path"] in self.route_paths else "other")
        duration_seconds = time.perf_counter() - start_time
        self.metrics.http_requests.labels(route, tracker.status_code).inc()
        self.metrics.http_request_duration.labels(route).observe(duration_seconds)
        level = logging.DEBUG if route in _PROBE_PATHS else logging.INFO
        error_suffix = f" {tracker.error_type}" if tracker.error_type else ""
        logger.log(
            level, "%.10s %s %d %.3f s%s", scope["method"], route, tracker.status_code, duration_seconds, error_suffix
        )


class _ResponseTracker:
    """Wraps one request's `receive` and `send` to add the common response headers and to record the outcome."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._has_started = False
        self._is_complete = False
        self._is_event_stream = False
        self._has_disconnected = False
        # A client that has received `Content-Length` bytes may disconnect before the final ASGI message is sent.
        self._unsent_bytes = math.inf
        self.status_code = _CLIENT_CLOSED_REQUEST_STATUS
        self.error_type = ""

    async def receive_message(self) -> Message:
        """Receive an ASGI message, and record status 499 if it is a disconnect before the response is complete."""
        message = await self._receive()
        if message["type"] == "http.disconnect" and not self._is_complete:
            self.status_code = _CLIENT_CLOSED_REQUEST_STATUS
            self._has_disconnected = True
        return message

    async def send_message(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers.update({"x-request-id": _REQUEST_ID.get(), "x-content-type-options": "nosniff"})
            self._has_started = True
            self._is_event_stream = "event-stream" in headers.get("content-type", "")
            self.status_code = _CLIENT_CLOSED_REQUEST_STATUS if self._has_disconnected else message["status"]
            self._unsent_bytes = float(headers.get("content-length", math.inf))
        else:
            self._unsent_bytes -= len(message.get("body", b""))
            self._is_complete = not (message.get("more_body") and self._unsent_bytes)
        await self._send(message)

    async def send_error(self, error: LongreadError) -> None:
        """Send `error` as the response, or as the last event of an open event stream, and record its status.

        Nothing can be sent if any other kind of response has started.
        """
        response = create_error_response(error)
        with suppress(TimeoutError):
            async with asyncio.timeout(_ERROR_SEND_TIMEOUT_SECONDS):
                if not self._has_started:
                    await response(self._scope, self._receive, self.send_message)
                elif self._is_event_stream and not self._is_complete:
                    error_event = encode_sse_event(bytes(response.body).decode(), "error")
                    await self.send_message({"type": "http.response.body", "body": error_event})
        self.status_code = response.status_code
        self.error_type = error.kind
