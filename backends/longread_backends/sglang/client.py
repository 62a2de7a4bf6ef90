"""The `Backend` for SGLang. When a worker fails, the request is sent again with its output so far, and resumes."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Protocol

import aiohttp

from longread_backends.models.checkpoint import Checkpoint
from longread_backends.protocol.backend import BackendStats
from longread_backends.protocol.errors import BackendError, ModelError
from longread_backends.protocol.generation import PROBE_TOKEN_IDS, GenerationChunk, GenerationRequest, SamplingParams
from longread_backends.sglang import SUPPORTED_SGLANG_VERSION
from longread_backends.sglang.generate_stream import (
    GenerationInterruptedError,
    SglangAddress,
    SglangUnavailableError,
    stream_generation,
)
from longread_backends.sglang.payload import RequestPayload, WorkerFingerprint, compute_model_fingerprint
from longread_kernels.window import Window

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_INTERRUPTIONS = 4  # With no new token between them. The request itself may be what crashes workers.
_OUTAGE_TIMEOUT_SECONDS = 120
_OUTAGE_RETRY_DELAY_SECONDS = 1


class SglangServer(Protocol):
    """An SGLang server or router, either launched locally or remote."""

    async def start(self) -> int:
        """Launch or contact the server, and return how many requests can usefully run at once."""

    def describe_device(self) -> str: ...

    async def get_address(self) -> SglangAddress:
        """Return the current address. A local server's changes when it restarts."""

    def is_healthy(self) -> bool: ...

    async def aclose(self) -> None: ...


@dataclass(eq=False)
class _SglangRequestProgress:
    """The state of one request that persists across its attempts."""

    token_ids: list[int]  # The prompt, and the output so far.
    window: Window
    chunk_count: int = 0
    is_running: bool = False  # The current attempt has produced a token.
    kv_usage: float = 0  # The fraction of its worker's KV pool in use, as of its last chunk.


class SglangBackend:
    """Streams requests from `server`, and accepts tokens only from workers that run `checkpoint` with `window`."""

    def __init__(self, server: SglangServer, checkpoint: Checkpoint, window: int | None) -> None:
        self._server = server
        self._fingerprint = WorkerFingerprint(SUPPORTED_SGLANG_VERSION, compute_model_fingerprint(checkpoint), window)
        self._active_requests: set[_SglangRequestProgress] = set()
        self._outage_start_time: float | None = None  # Of the first SglangUnavailableError since the last token.
        self._last_unavailable_time = -math.inf
        self._session: aiohttp.ClientSession | None = None
        self._is_started = False

    async def start(self) -> int:
        """Start the server, check it with a probe request, and return its concurrency. Raises ModelError."""
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, force_close=True))
        try:
            concurrency = await self._server.start()
            async for _ in self.generate(GenerationRequest(PROBE_TOKEN_IDS, SamplingParams(max_tokens=1))):
                self._is_started = True
        except BaseException as error:
            await self.aclose()
            if isinstance(error, BackendError):
                raise ModelError(str(error)) from error
            raise
        return concurrency

    def describe_device(self) -> str:
        return self._server.describe_device()

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationChunk, None]:
        """Yield the output chunks of `request`, resuming after an interrupted stream or an outage.

        Raises BackendError if SGLang rejects the request, or once the limit on interruptions or outage time is reached.
        """
        payload = await asyncio.to_thread(
            RequestPayload.from_request, request, self._fingerprint.model_fingerprint, self._fingerprint.window
        )
        progress = _SglangRequestProgress([*request.prompt_token_ids], Window(payload.prompt_length, payload.window))
        encoded_payload = payload.encode()
        max_sequence_length = payload.prompt_length + payload.sampling_params.max_tokens
        del request, payload  # Keep the images only in their compressed form.
        self._active_requests.add(progress)
        try:
            interruption_count = 0
            while True:
                try:
                    async with aclosing(self._stream_attempt(progress, encoded_payload, max_sequence_length)) as chunks:
                        async for chunk in chunks:
                            interruption_count = 0
                            yield chunk
                    return
                except SglangUnavailableError as error:
                    await self._wait_before_retry(error)
                except GenerationInterruptedError as error:
                    interruption_count += 1
                    if interruption_count >= _MAX_CONSECUTIVE_INTERRUPTIONS:
                        raise
                    logger.warning("%s Trying again.", error)
        finally:
            self._active_requests.remove(progress)

    def is_healthy(self) -> bool:
        return self._is_started and self._server.is_healthy()

    def get_stats(self) -> BackendStats:
        """Return the counts of this client's requests only, and the highest KV usage among their workers."""
        running = [progress for progress in self._active_requests if progress.is_running]
        kv_token_count = sum(progress.window.count_kv_tokens(len(progress.token_ids)) for progress in running)
        kv_cache_usage = max((progress.kv_usage for progress in running), default=0)
        return BackendStats(len(running), len(self._active_requests) - len(running), kv_token_count, kv_cache_usage)

    async def aclose(self) -> None:
        self._is_started = False
        if self._session:
            await self._session.close()
        await self._server.aclose()

    async def _stream_attempt(
        self, progress: _SglangRequestProgress, encoded_payload: str, max_sequence_length: int
    ) -> AsyncGenerator[GenerationChunk, None]:
        """Yield the chunks of one POST that continues from `progress.token_ids`, and record them in `progress`.

        Each chunk of an earlier attempt counts as one forward pass in the final `FinishInfo`.
        """
        earlier_chunk_count = progress.chunk_count
        progress.is_running = False
        sampling_params = {"max_new_tokens": max_sequence_length - len(progress.token_ids)}
        body = {"input_ids": progress.token_ids, "extra_key": encoded_payload, "sampling_params": sampling_params}
        address = await self._server.get_address()
        if self._session is None or self._session.closed:
            raise BackendError("The connection to SGLang is closed.")
        async with aclosing(stream_generation(self._session, address, body, self._fingerprint)) as chunks:
            async for chunk, kv_usage in chunks:
                progress.kv_usage = kv_usage
                progress.token_ids += chunk.token_ids
                progress.chunk_count += 1
                progress.is_running = True
                self._outage_start_time = None
                if chunk.finish_info:
                    forward_passes = earlier_chunk_count + chunk.finish_info.forward_passes
                    yield replace(chunk, finish_info=replace(chunk.finish_info, forward_passes=forward_passes))
                else:
                    yield chunk

    async def _wait_before_retry(self, error: SglangUnavailableError) -> None:
        """Sleep for the retry delay, or raise `error` if the outage has lasted over _OUTAGE_TIMEOUT_SECONDS.

        All requests share the outage's start time, so that a long document does not wait again for each of its pages.
        """
        now = time.monotonic()
        if now - self._last_unavailable_time > _OUTAGE_TIMEOUT_SECONDS:  # This is a new outage.
            self._outage_start_time = None
            logger.warning("%s Waiting for it.", error)
        self._outage_start_time = self._outage_start_time or now
        self._last_unavailable_time = now
        if now - self._outage_start_time > _OUTAGE_TIMEOUT_SECONDS:
            raise error
        await asyncio.sleep(_OUTAGE_RETRY_DELAY_SECONDS)
