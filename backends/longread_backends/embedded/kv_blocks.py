"""Allocation of KV cache blocks to sequences. The KV tensors themselves belong to the model runner."""

import heapq
from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from longread_kernels.window import CausalQueryRange, Window

KV_BLOCK_SIZE = 16  # Slots per block; a slot holds the KV of one token.


def count_kv_blocks(token_count: int) -> int:
    """Return `token_count` divided by KV_BLOCK_SIZE, rounded up."""
    return -(-token_count // KV_BLOCK_SIZE)


class KVBlockPool:
    """Allocates the lowest free block ids first, so that memory above the peak usage is never touched."""

    def __init__(self, total_block_count: int) -> None:
        self.total_block_count = total_block_count
        self._free_block_ids = list(range(total_block_count))  # A min-heap.

    @property
    def used_block_count(self) -> int:
        return self.total_block_count - len(self._free_block_ids)

    def allocate_blocks(self, block_count: int) -> list[int]:
        """Return the ids of `block_count` blocks. The caller must have checked that so many are free."""
        return [heapq.heappop(self._free_block_ids) for _ in range(block_count)]

    def free_blocks(self, block_ids: Iterable[int]) -> None:
        for block_id in block_ids:
            heapq.heappush(self._free_block_ids, block_id)


def count_max_kv_blocks(window: Window, max_tokens: int, max_draft_tokens: int, shared_prefix_length: int = 0) -> int:
    """Return the peak block count of a sequence that generates up to `max_tokens` under `window`.

    It covers the verification of a draft of `max_draft_tokens`, and includes the blocks of the shared prefix.
    """
    output_block_count = count_kv_blocks(max_tokens)
    if window.size is not None:  # One more block, since neither end of the window is aligned to a block.
        output_block_count = min(output_block_count, count_kv_blocks(window.size + max_draft_tokens - 1) + 1)
    own_prompt_block_count = count_kv_blocks(window.prefix_len - shared_prefix_length)
    return count_kv_blocks(shared_prefix_length) + own_prompt_block_count + output_block_count


class KVBlockTable:
    """The KV blocks of one sequence. Output KV starts in a new block, so prompt blocks hold only prompt KV.

    Draft tokens are written to new slots past the end, and eviction follows only accepted tokens. So a rejected draft
    never overwrites an entry that is still inside the window.
    """

    def __init__(
        self,
        block_pool: KVBlockPool,
        window: Window,
        shared_prefix_length: int = 0,
        shared_block_ids: Iterable[int] = (),
    ) -> None:
        """Allocate the prompt's blocks.

        Its first `shared_prefix_length` positions are in `shared_block_ids`, which the prefix cache owns.
        """
        self._block_pool = block_pool
        self._window = window
        self._prompt_block_ids = block_pool.allocate_blocks(count_kv_blocks(window.prefix_len - shared_prefix_length))
        shared_slots = _list_slots(shared_block_ids)[:shared_prefix_length]
        self._prompt_slots = np.concatenate([shared_slots, _list_slots(self._prompt_block_ids)])[: window.prefix_len]
        self._output_block_ids: deque[int] = deque()
        self._base_position = window.prefix_len  # The position stored in the first slot of `_output_block_ids`.

    def allocate_query_range(self, start: int, stop: int) -> CausalQueryRange:
        """Allocate slots up to position `stop`, and return the range [start, stop) with all slots it attends to."""
        if stop <= self._window.prefix_len:
            return CausalQueryRange(self._window, start, stop, self._prompt_slots[:stop])
        self._grow_to_length(stop)
        window_offset = self._window.get_window_start(start) - self._base_position
        output_slots = _list_slots(self._output_block_ids)[window_offset : stop - self._base_position]
        return CausalQueryRange(self._window, start, stop, np.concatenate([self._prompt_slots, output_slots]))

    def resize_to_length(self, sequence_length: int) -> None:
        """Free the blocks before the window and past `sequence_length`, and ensure a slot for the newest token."""
        window_start = self._window.get_window_start(sequence_length - 1)
        while self._output_block_ids and self._base_position + KV_BLOCK_SIZE <= window_start:
            self._block_pool.free_blocks([self._output_block_ids.popleft()])
            self._base_position += KV_BLOCK_SIZE
        while len(self._output_block_ids) > count_kv_blocks(sequence_length - self._base_position):
            self._block_pool.free_blocks([self._output_block_ids.pop()])
        self._grow_to_length(sequence_length)

    def release_blocks(self) -> None:
        """Return all blocks except the shared ones to the pool. The table must not be used afterwards."""
        self._block_pool.free_blocks([*self._prompt_block_ids, *self._output_block_ids])

    def _grow_to_length(self, sequence_length: int) -> None:
        missing_block_count = count_kv_blocks(sequence_length - self._base_position) - len(self._output_block_ids)
        self._output_block_ids += self._block_pool.allocate_blocks(missing_block_count)


def _list_slots(block_ids: Iterable[int]) -> NDArray[np.int32]:
    """Return the slot indices of `block_ids`, in order, with shape [block count * KV_BLOCK_SIZE]."""
    first_slots = np.fromiter(block_ids, np.int32) * KV_BLOCK_SIZE
    return np.add.outer(first_slots, np.arange(KV_BLOCK_SIZE), dtype=np.int32).ravel()
