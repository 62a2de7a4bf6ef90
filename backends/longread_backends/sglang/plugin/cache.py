"""R-SWA in SGLang's KV allocator. Prompt KV enters the radix tree; output KV never does, and is evicted by window."""

from collections.abc import Iterable, Sequence
from typing import Any, override

import numpy as np
import torch
from sglang.srt.mem_cache.allocation import alloc_token_slots
from sglang.srt.mem_cache.radix_cache import RadixCache
from torch import Tensor

from longread_backends.sglang.plugin.request import RswaRequest
from longread_kernels.transfer import copy_to_device

type _RequestPositionRange = tuple[RswaRequest, int, int]  # A request, and its positions [start, stop).


class RswaRadixCache(RadixCache):
    """A radix cache that frees output KV once it leaves the window.

    A request's row of the slot table therefore has `evicted_slot_count` stale entries, directly after its prompt.
    """

    @override
    def checkpoint(self, req: RswaRequest, *, up_to: int) -> None:
        """Insert the KV of `req` before position `up_to` into the radix tree, but none past its prompt."""
        up_to = min(up_to, req.window.prefix_len)
        if up_to > req.kv.cache_protected_len:
            super().checkpoint(req, up_to=up_to)

    def evict_outside_window(self, requests: Iterable[RswaRequest]) -> None:
        """Free the slots that the next position of each request does not attend to. No batch may be in flight."""
        position_ranges = []
        for req in requests:
            if req.request_state:
                first_retained_position = req.window.prefix_len + req.evicted_slot_count
                window_start = req.window.get_window_start(req.request_state.computed_token_count)
                position_ranges.append((req, first_retained_position, window_start))
                req.evicted_slot_count = window_start - req.window.prefix_len
        self._free_position_ranges(position_ranges)

    def claim_kv_row(self, req: RswaRequest) -> bool:
        """Release the slots, the prefix lock and the table row of `req`, and return True so that SGLang does not.

        SGLang's own release would also free the stale entries, whose slots may now belong to other requests.
        """
        prompt_length = req.window.prefix_len
        allocated_length = req.kv.kv_allocated_len
        uncached_prompt_range = req, req.kv.cache_protected_len, min(prompt_length, allocated_length)
        output_range = req, prompt_length + req.evicted_slot_count, allocated_length
        self._free_position_ranges([uncached_prompt_range, output_range])
        self.unlock(req.lock)
        req.lock = None
        req.evicted_slot_count = 0
        self.req_to_token_pool.free(req)
        req.kv.mark_kv_released()
        req.on_release()
        return True

    def allocate_slots(self, position_ranges: Sequence[_RequestPositionRange]) -> None:
        """Allocate a KV slot for each position in `position_ranges`, and write it to the slot table."""
        table_indices = self._build_table_indices(position_ranges)
        if len(table_indices):
            slot_table = self.req_to_token_pool.req_to_token.view(-1)
            slot_table[table_indices] = alloc_token_slots(self, len(table_indices)).to(slot_table.dtype)

    def _free_position_ranges(self, position_ranges: Sequence[_RequestPositionRange]) -> None:
        table_indices = self._build_table_indices(position_ranges)
        if len(table_indices):
            self.token_to_kv_pool_allocator.free(self.req_to_token_pool.req_to_token.view(-1)[table_indices].long())

    def _build_table_indices(self, position_ranges: Sequence[_RequestPositionRange]) -> Tensor:
        """Return the int64 indices of `position_ranges` in the flattened slot table, on that table's device."""
        slot_table: Tensor = self.req_to_token_pool.req_to_token
        table_indices: list[int] = []
        for req, start, stop in position_ranges:
            row_offset = req.kv.req_pool_idx * slot_table.shape[1]
            table_indices.extend(range(row_offset + start, row_offset + stop))
        return copy_to_device(np.array(table_indices, np.int64), slot_table.device)


def _get_decode_allocation_range(req: RswaRequest) -> _RequestPositionRange:
    """Return the positions that need new slots for the next decode step. A rejected draft's slots are reused."""
    assert req.request_state
    return req, req.kv.kv_allocated_len, req.request_state.computed_token_count + req.max_decode_row_count


def count_decode_slots(batch: Any, selected_indices: Sequence[int] | None = None) -> int:
    """Return the number of new slots that the next decode step needs for `batch`, or for its `selected_indices`."""
    requests = batch.reqs if selected_indices is None else [batch.reqs[index] for index in selected_indices]
    return sum(stop - start for _, start, stop in map(_get_decode_allocation_range, requests))


def allocate_decode_slots(batch: Any) -> None:
    """Allocate the slots of one decode step for SGLang's `batch`, and update its sequence lengths.

    SGLang's own version reserves two drafts, since it does not know how much of the previous one was accepted.
    """
    position_ranges = list(map(_get_decode_allocation_range, batch.reqs))
    batch.tree_cache.allocate_slots(position_ranges)
    for req, _, stop in position_ranges:
        req.kv.kv_allocated_len = stop
        req.decode_batch_idx += 1
    seq_lens = np.array([stop - req.max_decode_row_count for req, _, stop in position_ranges], np.int64)
    batch.seq_lens = copy_to_device(seq_lens, batch.seq_lens.device)
    batch.seq_lens_cpu = torch.from_numpy(seq_lens)
    batch.seq_lens_sum = int(seq_lens.sum())
