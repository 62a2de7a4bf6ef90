"""Continuous batching: admit requests, choose each step's batch and its KV slots, and commit the sampled tokens."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from longread_backends.embedded.kv_blocks import (
    KV_BLOCK_SIZE,
    KVBlockPool,
    KVBlockTable,
    count_kv_blocks,
    count_max_kv_blocks,
)
from longread_backends.embedded.prefix_cache import PrefixCache, PrefixKey, SharedPrefix
from longread_backends.model_executor.batch import ResampleCallback, SampledToken, ScheduleBatch, ScheduledRequest
from longread_backends.model_executor.request_state import RequestState, check_request_length
from longread_backends.protocol.backend import BackendStats
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationChunk, GenerationRequest
from longread_backends.sampling.output_state import OutputState
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS, StepCostModel
from longread_backends.spec_decode.proposer_registry import ProposerRegistry
from longread_kernels.window import Window

# Decoding requests are split into micro-batches: one on the device, one on the host, and one waiting for its drafts.
# Below these counts they stay together, since each micro-batch reads the weights again.
_MIN_REQUESTS_FOR_TWO_MICRO_BATCHES = 8
_MIN_REQUESTS_FOR_THREE_MICRO_BATCHES = 32
# Unreferenced prefixes keep at most kv_block_count / this many blocks, or those of `max_model_len` if that is more.
_EVICTABLE_POOL_DIVISOR = 8


@dataclass(frozen=True)
class SchedulerConfig:
    """The KV cache capacity and the batching limits of one engine."""

    kv_block_count: int
    max_running_requests: int
    chunked_prefill_size: int  # The maximum number of prompt tokens in one batch.
    max_model_len: int
    window: int | None  # The R-SWA window in tokens, or None for full attention.
    max_concurrent_batches: int = 1  # With two in flight, the host prepares one while the device runs the other.


class _WaitingRequest(NamedTuple):
    """A request that has not been admitted, and holds no KV blocks."""

    state: RequestState
    reserved_block_count: int  # Its peak usage, which must be available at admission.
    prefix_key: PrefixKey | None


@dataclass
class _RunningRequest:
    """An admitted request and its KV blocks."""

    state: RequestState
    reserved_block_count: int
    block_table: KVBlockTable
    shared_prefix: SharedPrefix | None
    last_scheduled_order: int = 0
    is_in_flight: bool = False  # It is in a batch that has not been committed.

    @property
    def is_decoding(self) -> bool:
        return self.state.computed_token_count >= self.state.window.prefix_len


class Scheduler:
    """Admits requests in arrival order, once their peak KV usage can be reserved. So none is ever preempted."""

    def __init__(
        self,
        config: SchedulerConfig,
        cost_model: StepCostModel,
        proposer_registry: ProposerRegistry,
        create_output_state: Callable[[GenerationRequest], OutputState],
    ) -> None:
        self._config = config
        self._cost_model = cost_model
        self._proposer_registry = proposer_registry
        self._create_output_state = create_output_state
        self._schedule_counter = itertools.count()
        self._decode_batch_size = 1  # Requests per micro-batch, as of the last `schedule_batch`.
        self._block_pool = KVBlockPool(config.kv_block_count)
        self._prefix_cache = PrefixCache(self._block_pool)
        self._max_evictable_blocks = max(
            count_kv_blocks(config.max_model_len), config.kv_block_count // _EVICTABLE_POOL_DIVISOR
        )
        self._waiting: dict[int, _WaitingRequest] = {}
        self._running: dict[int, _RunningRequest] = {}

    def get_stats(self) -> BackendStats:
        """Return the request counts and the KV usage, which excludes unreferenced cached prefixes."""
        block_count = self._block_pool.used_block_count - self._prefix_cache.evictable_block_count
        kv_cache_usage = block_count / self._config.kv_block_count
        return BackendStats(len(self._running), len(self._waiting), block_count * KV_BLOCK_SIZE, kv_cache_usage)

    def add_request(self, request_id: int, request: GenerationRequest, prefix_key: PrefixKey | None = None) -> None:
        """Queue `request`. Raises BackendError if it exceeds `max_model_len` or the whole KV cache."""
        config = self._config
        max_tokens = request.sampling_params.max_tokens
        check_request_length(len(request.prompt_token_ids), max_tokens, config.max_model_len)
        window = Window(len(request.prompt_token_ids), config.window)
        max_draft_tokens = 0 if request.draft_text_layers is None else MAX_DRAFT_TOKENS
        shared_prefix_length = prefix_key.token_count if prefix_key else 0
        block_count = count_max_kv_blocks(window, max_tokens, max_draft_tokens, shared_prefix_length)
        if block_count > config.kv_block_count:
            raise BackendError(
                f"The request needs {block_count * KV_BLOCK_SIZE} KV slots; "
                f"the KV cache has {config.kv_block_count * KV_BLOCK_SIZE}."
            )
        state = RequestState(request_id, request, self._create_output_state(request), window, self._proposer_registry)
        self._waiting[request_id] = _WaitingRequest(state, block_count, prefix_key)

    def remove_request(self, request_id: int) -> None:
        """Drop the request, its draft proposer and its KV blocks. An unknown `request_id` is ignored."""
        self._proposer_registry.remove_request(request_id)
        self._waiting.pop(request_id, None)
        if running := self._running.pop(request_id, None):
            running.block_table.release_blocks()
            if running.shared_prefix:
                self._prefix_cache.release_prefix(running.shared_prefix)
                self._prefix_cache.evict_prefixes(self._max_evictable_blocks)

    def schedule_batch(self) -> ScheduleBatch:
        """Admit waiting requests, and return a decode micro-batch followed by prefill chunks; possibly empty.

        A scheduled request is left out of later batches until `commit_tokens` is called for it.
        """
        self._admit_requests()
        batch = (*self._schedule_decodes(), *self._schedule_prefills())
        for scheduled in batch:
            running = self._running[scheduled.request_id]
            running.is_in_flight = True
            running.last_scheduled_order = next(self._schedule_counter)
        return batch

    def commit_tokens(
        self,
        scheduled_request: ScheduledRequest,
        sampled_tokens: Sequence[SampledToken],
        resample_token: ResampleCallback,
    ) -> GenerationChunk | None:
        """Apply `sampled_tokens` to the request, free the KV blocks it no longer needs, and return its new chunk.

        Returns None for a prefill chunk other than the last, and for a request that was removed while in flight.
        """
        if (running := self._running.get(scheduled_request.request_id)) is None:
            return None
        running.is_in_flight = False
        state = running.state
        draft_costs = self._cost_model.estimate_draft_costs(self._decode_batch_size)
        chunk = state.commit_tokens(scheduled_request, sampled_tokens, resample_token, draft_costs)
        if running.shared_prefix and state.computed_token_count >= running.shared_prefix.key.token_count:
            running.shared_prefix.is_computed = True
        if chunk:
            running.block_table.resize_to_length(state.sequence_length)
        return chunk

    def _schedule_decodes(self) -> list[ScheduledRequest]:
        """Return one micro-batch of the least recently scheduled decoding requests.

        If all of them form a single micro-batch, it is scheduled only when none of them is in flight.
        """
        decoding = [running for running in self._running.values() if running.is_decoding]
        ready = [running for running in decoding if not running.is_in_flight]
        ready.sort(key=lambda running: running.last_scheduled_order)
        micro_batch_count = self._count_micro_batches(len(decoding))
        self._decode_batch_size = max(1, math.ceil(len(decoding) / micro_batch_count))
        if micro_batch_count == 1 and len(ready) < len(decoding):
            return []
        return [
            running.state.schedule_decode(running.block_table.allocate_query_range)
            for running in ready[: self._decode_batch_size]
        ]

    def _count_micro_batches(self, decoding_request_count: int) -> int:
        if self._config.max_concurrent_batches <= 1 or decoding_request_count < _MIN_REQUESTS_FOR_TWO_MICRO_BATCHES:
            return 1
        return 2 if decoding_request_count < _MIN_REQUESTS_FOR_THREE_MICRO_BATCHES else 3

    def _schedule_prefills(self) -> Iterator[ScheduledRequest]:
        """Yield prompt chunks of at most `chunked_prefill_size` tokens in total, oldest request first.

        The oldest request that references a shared prefix computes it. The others wait, and then skip its tokens.
        """
        token_budget = self._config.chunked_prefill_size
        prefixes_in_progress = set[PrefixKey]()
        for running in self._running.values():
            state = running.state
            prefix = running.shared_prefix
            if prefix and prefix.is_computed:
                state.computed_token_count = max(state.computed_token_count, prefix.key.token_count)
            elif prefix and prefix.key in prefixes_in_progress:
                continue
            elif prefix:
                prefixes_in_progress.add(prefix.key)
            if token_budget and not (running.is_decoding or running.is_in_flight):
                start = state.computed_token_count
                token_count = min(token_budget, state.window.prefix_len - start)
                yield state.schedule_prefill(running.block_table.allocate_query_range(start, start + token_count))
                token_budget -= token_count

    def _admit_requests(self) -> None:
        """Start waiting requests in arrival order, up to the first whose blocks cannot be reserved."""
        reserved_block_count = sum(running.reserved_block_count for running in self._running.values())
        unreserved_block_count = self._config.kv_block_count - reserved_block_count
        while self._waiting and len(self._running) < self._config.max_running_requests:
            request_id, waiting = next(iter(self._waiting.items()))
            if waiting.reserved_block_count > unreserved_block_count:
                break
            unreserved_block_count -= waiting.reserved_block_count
            self._running[request_id] = self._start_request(self._waiting.pop(request_id), unreserved_block_count)

    def _start_request(self, waiting: _WaitingRequest, unreserved_block_count: int) -> _RunningRequest:
        """Evict unreferenced prefixes down to `unreserved_block_count`, and allocate the prompt blocks of `waiting`.

        Every request's reservation includes its shared prefix, since any of them may be the last to reference it.
        """
        state, reserved_block_count, prefix_key = waiting
        if prefix_key is None:
            self._prefix_cache.evict_prefixes(unreserved_block_count)
            return _RunningRequest(state, reserved_block_count, KVBlockTable(self._block_pool, state.window), None)
        prefix = self._prefix_cache.acquire_prefix(prefix_key, unreserved_block_count)
        block_table = KVBlockTable(self._block_pool, state.window, prefix_key.token_count, prefix.block_ids)
        return _RunningRequest(state, reserved_block_count, block_table, prefix)
