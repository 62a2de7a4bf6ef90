"""Add the timeouts that uvicorn lacks: for receiving request headers, and for a client to read its response.

An asyncio protocol delegates to uvicorn's and watches the transport, and an ASGI middleware tells it when a request
starts and ends. Neither reads uvicorn's internal state.
"""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, cast, override

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol


@dataclass
class _ConnectionState:
    """A connection's phase in the request cycle, shared between its protocol and the middleware."""

    phase: Literal["awaiting_headers", "processing", "idle"] = "awaiting_headers"
    response_count: int = 0


# uvicorn creates a request's task while handling received data, so the task inherits this. Its `reset_contextvars`
# option must stay off.
_CONNECTION_STATE: ContextVar[_ConnectionState] = ContextVar("connection_state")


def create_timeout_protocol(timeout_seconds: float) -> type[asyncio.Protocol]:
    """Return a class for uvicorn's `http` setting. The application must be wrapped in `ConnectionStateMiddleware`."""

    class ConfiguredTimeoutProtocol(_TimeoutProtocol):
        def __init__(self, **uvicorn_arguments: Any) -> None:
            super().__init__(H11Protocol(**uvicorn_arguments), timeout_seconds)

    return ConfiguredTimeoutProtocol


class _TimeoutProtocol(asyncio.Protocol):
    """Forwards every callback to `http_protocol`, and aborts the connection if its client stalls.

    Progress is checked every `timeout_seconds`, so a stall is detected within twice that. An idle keep-alive
    connection is left to uvicorn's own timeout, because its client may be about to reuse it.
    """

    def __init__(self, http_protocol: asyncio.Protocol, timeout_seconds: float) -> None:
        self._http_protocol = http_protocol
        self._timeout_seconds = timeout_seconds
        self._state = _ConnectionState()

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._http_protocol.connection_made(transport)
        self._check_progress(cast(asyncio.Transport, transport), None)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._http_protocol.connection_lost(exc)

    @override
    def data_received(self, data: bytes) -> None:
        if self._state.phase == "idle":
            self._state.phase = "awaiting_headers"
        _CONNECTION_STATE.set(self._state)
        self._http_protocol.data_received(data)

    @override
    def eof_received(self) -> bool | None:
        return self._http_protocol.eof_received()

    @override
    def pause_writing(self) -> None:
        self._http_protocol.pause_writing()

    @override
    def resume_writing(self) -> None:
        self._http_protocol.resume_writing()

    def _check_progress(self, transport: asyncio.Transport, previous_progress: tuple[int, int, bool] | None) -> None:
        """Schedule the next check, and abort if the server has waited for the client since `previous_progress`."""
        is_awaiting_headers = self._state.phase == "awaiting_headers"
        unsent_bytes = transport.get_write_buffer_size()
        progress = self._state.response_count, unsent_bytes, is_awaiting_headers
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._timeout_seconds, self._check_progress, transport, progress)
        if progress == previous_progress and (unsent_bytes or is_awaiting_headers):
            transport.abort()


@dataclass(frozen=True)
class ConnectionStateMiddleware:
    """Reports the start of each request and the end of its response to the connection's timeout protocol."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state = _CONNECTION_STATE.get()
        state.phase = "processing"

        async def send_and_update_state(message: Message) -> None:
            await send(message)
            # The client may start its next request as soon as the response ends, which is before `app` returns.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                state.phase = "idle"
                state.response_count += 1

        await self.app(scope, receive, send_and_update_state)
