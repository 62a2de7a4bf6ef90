"""Responses that do their work while they are sent, so that the request's task owns it and a disconnect cancels it."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from contextlib import aclosing
from types import MappingProxyType
from typing import IO, Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from sse_starlette import ServerSentEvent
from starlette.types import Receive, Scope, Send

_EVENT_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
)
# Stops a browser from running scripts in a document's content or loading its links, whatever media type it assumes.
UNTRUSTED_CONTENT_HEADERS = MappingProxyType(
    {
        "content-security-policy": "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'",
        "cache-control": "no-store",
    }
)
_SSE_LINE_SEPARATOR = "\n"  # sse-starlette defaults to CRLF.
_KEEP_ALIVE_COMMENT = ServerSentEvent(comment="keep-alive", sep=_SSE_LINE_SEPARATOR).encode()
_FILE_CHUNK_BYTES = 2**20


def encode_sse_event(data: str, event_name: str | None = None, event_id: str | None = None) -> bytes:
    """Return one server-sent event in its wire format. A client resumes after `event_id` with `Last-Event-ID`."""
    return ServerSentEvent(data, event=event_name, id=event_id, sep=_SSE_LINE_SEPARATOR).encode()


class FileDownloadResponse(Response):
    """Sends the whole of a seekable `file` as untrusted content, and closes it however the response ends."""

    def __init__(self, file: IO[bytes], media_type: str, headers: Mapping[str, str]) -> None:
        super().__init__()
        self._file = file
        self._file_media_type = media_type
        content_length = file.seek(0, os.SEEK_END)
        self._file_headers = {**UNTRUSTED_CONTENT_HEADERS, **headers, "content-length": str(content_length)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            self._file.seek(0)
            response = StreamingResponse(self._read_chunks(), 200, self._file_headers, self._file_media_type)
            await response(scope, receive, send)

    async def _read_chunks(self) -> AsyncIterator[bytes]:
        while chunk := await asyncio.to_thread(self._file.read, _FILE_CHUNK_BYTES):
            yield chunk


class DeferredResponse(Response):
    """Awaits `create_response()` and sends its result. A client disconnect cancels either step."""

    def __init__(self, create_response: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._create_response = create_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def create_and_send_response() -> None:
            response = await self._create_response()
            await response(scope, receive, send)

        await _run_until_first_complete(create_and_send_response(), _wait_for_disconnect(receive))


class EventStreamResponse(Response):
    """Sends encoded server-sent `events`, and a comment every `keep_alive_seconds`. A disconnect cancels `events`.

    The 200 status is sent with the first event or comment, so an error before that still gets its own HTTP status.

    sse-starlette's `EventSourceResponse` cannot replace this class. It sends the status before the first event, and
    its AnyIO cancel scope cancels every later `await` too, which interrupts the asynchronous cleanup of `events`.
    """

    def __init__(self, events: AsyncGenerator[bytes, None], keep_alive_seconds: float) -> None:
        super().__init__()
        self._events = events
        self._keep_alive_seconds = keep_alive_seconds
        self._send_lock = asyncio.Lock()
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _run_until_first_complete(
            self._send_events(send), self._send_keep_alives(send), _wait_for_disconnect(receive)
        )
        if self._has_started:
            await send({"type": "http.response.body"})

    async def _send_events(self, send: Send) -> None:
        async with aclosing(self._events):
            async for event in self._events:
                await self._send_chunk(event, send)

    async def _send_keep_alives(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._keep_alive_seconds)
            await self._send_chunk(_KEEP_ALIVE_COMMENT, send)

    async def _send_chunk(self, chunk: bytes, send: Send) -> None:
        """Send `chunk` of the body, preceded by the status and headers if it is the first."""
        async with self._send_lock:
            if not self._has_started:
                self._has_started = True
                await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_STREAM_HEADERS)})
            await send({"type": "http.response.body", "body": chunk, "more_body": True})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _run_until_first_complete(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run `coroutines` until one ends, cancel the others, and await their cleanup.

    If any raised an `Exception`, re-raise the first in argument order.
    """
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result
