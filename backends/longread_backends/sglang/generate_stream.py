"""One attempt at a request: a POST to SGLang's `/generate`, and the server-sent events of its response."""

import io
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus

import aiohttp
import msgspec

from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationChunk
from longread_backends.sglang import SUPPORTED_SGLANG_VERSION
from longread_backends.sglang.payload import (
    TOKEN_METADATA_KEY,
    WORKER_FINGERPRINT_KEY,
    TokenMetadata,
    WorkerFingerprint,
)

# In seconds. The read timeout is long because a request may be queued behind long ones.
_GENERATE_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=1800)
_READ_BUFFER_BYTES = 1 << 24  # This bounds the size of one event.
_MAX_QUOTED_ERROR_BYTES = 300  # Of an error response's body.


class SglangUnavailableError(BackendError):
    """No worker accepted the request: SGLang is unreachable, overloaded or returned a server error."""


class GenerationInterruptedError(BackendError):
    """A worker accepted the request but did not finish it, or failed verification. Another worker may succeed."""


@dataclass(frozen=True)
class SglangAddress:
    """The base URL of an SGLang server or router, and its API key."""

    url: str
    api_key: str | None = field(repr=False)

    @property
    def headers(self) -> dict[str, str]:
        authorization = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return {"Content-Type": "application/json"} | authorization


class _SglangStatus(msgspec.Struct):
    """SGLang's `finish_reason` or `error` object."""

    type: str | None = None
    message: str | None = None
    status_code: int | None = None


class _SglangMetaInfo(msgspec.Struct):
    """An event's `meta_info`, with the two fields that the plugin adds."""

    finish_reason: _SglangStatus | None = None
    fingerprints: list[WorkerFingerprint | None] = msgspec.field(default_factory=list, name=WORKER_FINGERPRINT_KEY)
    token_metadata: list[TokenMetadata | None] = msgspec.field(default_factory=list, name=TOKEN_METADATA_KEY)


class _SglangStreamEvent(msgspec.Struct):
    """One server-sent event of `/generate`. `output_ids` has only the tokens since the previous event."""

    output_ids: list[int] = []
    meta_info: _SglangMetaInfo = msgspec.field(default_factory=_SglangMetaInfo)
    error: _SglangStatus | None = None


async def stream_generation(
    session: aiohttp.ClientSession,
    address: SglangAddress,
    request_body: Mapping[str, object],
    expected_fingerprint: WorkerFingerprint,
) -> AsyncGenerator[tuple[GenerationChunk, float], None]:
    """POST `request_body`, and yield each chunk with the fraction of the worker's KV pool that is in use.

    No token is yielded unless the worker reports `expected_fingerprint`. Closing the generator drops the connection,
    which aborts the request. SglangUnavailableError and GenerationInterruptedError are retryable; other errors are not.
    """
    streaming_body = {**request_body, "stream": True}
    async with await _post_generate(session, address, msgspec.json.encode(streaming_body)) as response:
        is_worker_verified = False
        try:
            await _check_status(response, address)
            async for line in response.content:
                if line.startswith(b"data: {") and line.endswith(b"\n"):
                    event = _parse_event(line.removeprefix(b"data: "))
                    if not event.output_ids:  # SGLang sends such events, for example after a retraction.
                        continue
                    if not is_worker_verified:
                        _check_fingerprint(event.meta_info.fingerprints, expected_fingerprint)
                        is_worker_verified = True
                    chunk, kv_usage = _build_chunk(event)
                    yield chunk, kv_usage
                    if chunk.finish_info:
                        return
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise GenerationInterruptedError(f"SGLang's response stream broke off ({type(error).__name__}).") from error
    raise GenerationInterruptedError("SGLang's response stream broke off.")


async def _post_generate(session: aiohttp.ClientSession, address: SglangAddress, body: bytes) -> aiohttp.ClientResponse:
    try:
        return await session.post(
            f"{address.url}/generate",
            data=io.BytesIO(body),
            headers=address.headers,
            timeout=_GENERATE_TIMEOUT,
            allow_redirects=False,
            read_bufsize=_READ_BUFFER_BYTES,
        )
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SglangUnavailableError(f"SGLang cannot be reached at {address.url} ({error}).") from error


async def _check_status(response: aiohttp.ClientResponse, address: SglangAddress) -> None:
    """Raise SglangUnavailableError for status 408, 429 or 5xx, and BackendError for any other status except 200."""
    if response.status != HTTPStatus.OK:
        body_excerpt = " ".join((await response.content.read(_MAX_QUOTED_ERROR_BYTES)).decode(errors="replace").split())
        is_transient = response.status >= HTTPStatus.INTERNAL_SERVER_ERROR or response.status in (
            HTTPStatus.REQUEST_TIMEOUT,
            HTTPStatus.TOO_MANY_REQUESTS,
        )
        error_type = SglangUnavailableError if is_transient else BackendError
        raise error_type(f"{address.url} returned status {response.status}: {body_excerpt}")


def _parse_event(data: bytes) -> _SglangStreamEvent:
    """Decode one event's JSON. If it reports an error or an abort, raise the matching kind of BackendError."""
    event = msgspec.json.decode(data, type=_SglangStreamEvent)
    if event.error:
        raise BackendError(f"SGLang refused the request: {event.error.message}")
    if (reason := event.meta_info.finish_reason) and reason.type == "abort":
        if reason.status_code in (HTTPStatus.BAD_REQUEST, HTTPStatus.INTERNAL_SERVER_ERROR):
            raise BackendError(reason.message)
        is_overloaded = reason.status_code == HTTPStatus.SERVICE_UNAVAILABLE  # For example, its queue is full.
        error_type = SglangUnavailableError if is_overloaded else GenerationInterruptedError
        raise error_type(f"SGLang aborted the request: {reason.message}")
    return event


def _check_fingerprint(reported: Sequence[WorkerFingerprint | None], expected: WorkerFingerprint) -> None:
    """Raise GenerationInterruptedError, naming the cause, unless the first of `reported` equals `expected`."""
    fingerprint = reported[0] if reported else None
    if fingerprint is None:
        raise GenerationInterruptedError(
            "An SGLang worker runs without Longread's plugin, and would use the wrong attention mask; "
            "install Longread there, and start it with --attention-backend rswa."
        )
    if fingerprint.sglang_version != SUPPORTED_SGLANG_VERSION:
        raise GenerationInterruptedError(
            f"Longread is tested with SGLang {SUPPORTED_SGLANG_VERSION} only, "
            f"and a worker has {fingerprint.sglang_version}."
        )
    if fingerprint != expected:
        raise GenerationInterruptedError(
            "An SGLang worker runs another model or window than was requested: "
            f"model_fingerprint={fingerprint.model_fingerprint} and window={fingerprint.window}, "
            f"not {expected.model_fingerprint} and {expected.window}."
        )


def _build_chunk(event: _SglangStreamEvent) -> tuple[GenerationChunk, float]:
    """Return the tokens of `event`, which may cover several steps, as one chunk, and the last step's KV usage."""
    token_metadata = [metadata for metadata in event.meta_info.token_metadata if metadata]
    if len(token_metadata) != len(event.output_ids) or not token_metadata[-1].step_metadata:
        raise GenerationInterruptedError(f"SGLang's response has missing or incomplete {TOKEN_METADATA_KEY}.")
    steps = [metadata.step_metadata for metadata in token_metadata if metadata.step_metadata]
    chunk = GenerationChunk(
        tuple(event.output_ids),
        tuple(metadata.logprob for metadata in token_metadata),
        steps[-1].finish_info,
        tuple(index for index, metadata in enumerate(token_metadata) if metadata.is_forced),
        tuple(metadata.top_logprobs for metadata in token_metadata if metadata.top_logprobs),
        sum(step.draft_token_count for step in steps),
        sum(step.accepted_token_count for step in steps),
    )
    return chunk, steps[-1].kv_usage
