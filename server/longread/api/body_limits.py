"""Reject a request body before it exhausts memory or disk space, and time out an upload that has stalled."""

import asyncio
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from longread.api.errors import RequestTimeoutError
from longread.common.errors import BusyError, TooLargeError
from longread.common.settings import ServerSettings
from longread.scheduling.page_quota import PageQuota

_MULTIPART_PATHS = ("/ocr", "/jobs", "/v1/files")  # Their forms are spooled to disk. Any other body is held in memory.
_MAX_IN_FLIGHT_BODIES = 8  # Counted in bodies of the maximum size; more fit if they are smaller.
_RETRY_AFTER_SECONDS = 5


@dataclass
class _BodyQuota:
    """A size limit for one request body, and a limit for all in-flight bodies together."""

    max_body_mb: int
    in_flight_bytes: int = 0

    def check_capacity(self, body_bytes: int, additional_bytes: int) -> None:
        """Raise `TooLargeError` if a body of `body_bytes` is too large, or `BusyError` if `additional_bytes` more
        would exceed the in-flight limit.
        """
        max_body_bytes = self.max_body_mb * 2**20
        if body_bytes > max_body_bytes:
            raise TooLargeError(f"The request body is larger than the limit of {self.max_body_mb} MB.")
        total_bytes = self.in_flight_bytes + additional_bytes
        limit_bytes = _MAX_IN_FLIGHT_BODIES * max_body_bytes
        if total_bytes > limit_bytes:
            raise BusyError(
                f"In-flight request bodies would total {total_bytes} bytes; the limit is {limit_bytes}"
                f" ({_MAX_IN_FLIGHT_BODIES} * {self.max_body_mb} MB). Retry later.",
                _RETRY_AFTER_SECONDS,
            )


class BodyLimitMiddleware:
    """Enforces the body quotas, first on `Content-Length` and then on each chunk, and the `stall_seconds` timeout.

    While `page_quota` is full, it also rejects a request that would need it, before the body is uploaded.
    """

    def __init__(self, app: ASGIApp, settings: ServerSettings, page_quota: PageQuota) -> None:
        self._app = app
        self._page_quota = page_quota
        self._timeout_seconds = settings.stall_seconds
        self._disk_quota = _BodyQuota(settings.max_upload_mb)
        self._memory_quota = _BodyQuota(settings.max_json_mb)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        path = scope["path"]
        is_multipart = headers.get("content-type", "").lower().startswith("multipart/form-data")
        quota = self._disk_quota if path in _MULTIPART_PATHS and is_multipart else self._memory_quota
        content_length = int(headers.get("content-length", 0))
        quota.check_capacity(content_length, content_length)
        if scope["method"] == "POST" and not path.startswith(("/v1/files", "/jobs")):
            self._page_quota.check_capacity(1)
        received_bytes = 0
        is_body_complete = False

        async def receive_within_limits() -> Message:
            nonlocal received_bytes, is_body_complete
            # After the body, `receive` only waits for a disconnect, which has no timeout.
            message = await (receive() if is_body_complete else self._receive_with_timeout(receive))
            chunk_bytes = len(message.get("body", b""))
            is_body_complete = not message.get("more_body")
            quota.check_capacity(received_bytes + chunk_bytes, chunk_bytes)
            received_bytes += chunk_bytes
            quota.in_flight_bytes += chunk_bytes
            return message

        try:
            await self._app(scope, receive_within_limits, send)
        finally:
            quota.in_flight_bytes -= received_bytes

    async def _receive_with_timeout(self, receive: Receive) -> Message:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await receive()
        except TimeoutError:
            raise RequestTimeoutError(
                f"The client sent no data for {self._timeout_seconds:g} seconds (stall_seconds)."
            ) from None
