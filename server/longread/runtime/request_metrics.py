"""Record the metrics of one model request."""

import time
from typing import Self

from longread.common.metrics import Metrics
from longread_backends.protocol.generation import GenerationChunk, GenerationRequest
from longread_kernels.window import Window


class RequestMetricsRecorder:
    """A context manager around one request's stream. On exit it removes the request from the KV gauges."""

    def __init__(self, metrics: Metrics, request: GenerationRequest, window: int | None) -> None:
        self._metrics = metrics
        self._window = Window(len(request.prompt_token_ids), window)
        self._first_token_time = self._last_chunk_time = time.perf_counter()
        self._output_token_count = 0
        self._finish_reason: str | None = None

    def __enter__(self) -> Self:
        return self

    def record_chunk(self, chunk: GenerationChunk) -> None:
        """Update the latency, token and KV metrics with `chunk`."""
        metrics = self._metrics
        now = time.perf_counter()
        previous_kv_token_count = self._output_kv_token_count
        token_count = len(chunk.token_ids)
        if not token_count:
            return
        if self._output_token_count:
            metrics.inter_token_latency.observe((now - self._last_chunk_time) / token_count)
        else:
            metrics.time_to_first_token.observe(now - self._last_chunk_time)
            metrics.stage_duration.labels("prefill").observe(now - self._last_chunk_time)
            metrics.prompt_tokens.inc(self._window.prefix_len)
            metrics.kv_prefix_tokens.inc(self._window.prefix_len)
            self._first_token_time = now
        self._output_token_count = self._output_token_count + token_count
        self._last_chunk_time = now
        self._finish_reason = chunk.finish_info.reason if chunk.finish_info else None
        metrics.generation_tokens.inc(token_count)
        added_kv_token_count = self._output_kv_token_count - previous_kv_token_count
        metrics.kv_window_tokens.inc(added_kv_token_count)
        metrics.kv_evicted_tokens.inc(token_count - added_kv_token_count)
        metrics.draft_tokens.inc(chunk.draft_token_count)
        metrics.accepted_draft_tokens.inc(chunk.accepted_token_count)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        metrics = self._metrics
        metrics.model_requests.labels(
            self._finish_reason or ("error" if isinstance(error, Exception) else "cancelled")
        ).inc()
        if self._output_token_count:
            metrics.stage_duration.labels("decode").observe(self._last_chunk_time - self._first_token_time)
            metrics.kv_prefix_tokens.dec(self._window.prefix_len)
            metrics.kv_window_tokens.dec(self._output_kv_token_count)

    @property
    def _output_kv_token_count(self) -> int:
        """The number of generated tokens that are in the KV cache."""
        return (
            self._window.count_kv_tokens(self._window.prefix_len + self._output_token_count) - self._window.prefix_len
        )
