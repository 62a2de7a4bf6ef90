"""The keys that each query of a batch attends to. They are computed once per forward pass and used by every layer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from longread_kernels.transfer import copy_to_device
from longread_kernels.window import CausalQueryRange, NonCausalQueryRange

# Each index tensor starts at a multiple of this many int32 entries, because Triton compiles another variant of a kernel
# for a pointer that is not aligned to 16 bytes.
_ALIGNMENT_ENTRIES = 4


class AttentionMetadata(NamedTuple):
    """The int32 index tensors of one batch.

    Key indices count from the start of a sequence's part of `kv_indices`. Query `q` of sequence `s` attends to key `j`
    if `j < kv_ends[q]`, unless `prefix_lens[s] <= j < window_starts[q]`. Those keys are generated tokens that have left
    the window of `q`, but that an earlier query of the batch attends to.
    """

    qo_indptr: Tensor  # [sequence_count + 1]: each sequence's offset in the queries.
    kv_indptr: Tensor  # [sequence_count + 1]: each sequence's offset in `kv_indices`.
    prefix_lens: Tensor  # [sequence_count]: for a non-causal sequence, its key count.
    window_starts: Tensor  # [query_count]
    kv_ends: Tensor  # [query_count]
    positions: Tensor  # [query_count]: each query's position in its sequence. Empty in a non-causal batch.
    slot_mapping: Tensor  # [query_count]: the slot for each query's own key and value. Empty in a non-causal batch.
    kv_indices: Tensor  # [key_count]: the KV cache slot of each key.
    max_query_len: int  # An upper bound on the query count of any one sequence.


class CudaGraphBuffers(NamedTuple):
    """Storage that keeps `AttentionMetadata` at fixed addresses, as a CUDA graph requires.

    A batch is padded with empty sequences to `sequence_count`, and with unused queries to `query_count`.
    """

    buffer: Tensor  # int32, with at least `get_buffer_size` entries.
    sequence_count: int
    query_count: int
    max_query_len: int

    @staticmethod
    def get_buffer_size(sequence_count: int, query_count: int, key_count: int) -> int:
        """Return the number of int32 entries that the metadata of a batch of this size needs, with its padding."""
        return 3 * sequence_count + 4 * query_count + key_count + 8 * _ALIGNMENT_ENTRIES


class _SequenceMetadata(NamedTuple):
    """One sequence's entries of the `AttentionMetadata` fields, on the host."""

    prefix_len: int
    window_starts: Sequence[int]
    kv_ends: Sequence[int]
    positions: Sequence[int]
    slot_mapping: Sequence[int]


def build_attention_metadata(
    query_ranges: Sequence[CausalQueryRange] | Sequence[NonCausalQueryRange],
    device: torch.device,
    graph_buffers: CudaGraphBuffers | None = None,
    slot_table: Tensor | None = None,
) -> AttentionMetadata:
    """Return the metadata for a batch with one sequence per query range. It is sent to `device` in a single copy.

    With `graph_buffers`, the tensors are padded views of its buffer, whose previous content is overwritten. With
    `slot_table`, a tensor on `device`, the ranges' `slots` are indices into that table, so the host does not need to
    know the actual slots. Raise `ValueError` if a causal range has the wrong number of slots.
    """
    prefix_lens, window_starts, kv_ends, positions, slot_mappings = zip(
        *map(_build_sequence_metadata, query_ranges), strict=True
    )
    query_counts = [len(sequence_kv_ends) for sequence_kv_ends in kv_ends]
    key_counts = [len(query_range.slots) for query_range in query_ranges]
    sequence_padding = [0] * (graph_buffers.sequence_count - len(query_ranges) if graph_buffers else 0)
    qo_indptr = [0, *accumulate(query_counts + sequence_padding)]
    kv_indptr = [0, *accumulate(key_counts + sequence_padding)]
    fields = [qo_indptr, kv_indptr, [*prefix_lens, *sequence_padding]]
    for per_query_field in (window_starts, kv_ends, positions, slot_mappings):
        entries = [entry for sequence_entries in per_query_field for entry in sequence_entries]
        fields.append(entries + [0] * (graph_buffers.query_count - len(entries) if graph_buffers else 0))

    aligned_fields = [np.array(field + [0] * (-len(field) % _ALIGNMENT_ENTRIES), np.int32) for field in fields]
    host_buffer = np.concatenate(
        [*aligned_fields, *(query_range.slots for query_range in query_ranges)], dtype=np.int32
    )
    device_buffer = copy_to_device(host_buffer, device, graph_buffers.buffer if graph_buffers else None)
    offsets = accumulate(map(len, aligned_fields), initial=0)
    lengths = [*map(len, fields), sum(key_counts)]
    tensors = [device_buffer[offset : offset + length] for offset, length in zip(offsets, lengths, strict=True)]
    if slot_table is not None:
        for table_indices in tensors[-2:]:  # `slot_mapping` and `kv_indices`
            table_indices.copy_(slot_table.index_select(0, table_indices))
    return AttentionMetadata._make([*tensors, graph_buffers.max_query_len if graph_buffers else max(query_counts)])


def _build_sequence_metadata(query_range: CausalQueryRange | NonCausalQueryRange) -> _SequenceMetadata:
    """Convert the positions of `query_range` to indices into its `slots`, which omit the evicted positions."""
    key_count = len(query_range.slots)
    if isinstance(query_range, NonCausalQueryRange):
        query_count = query_range.query_count
        return _SequenceMetadata(key_count, [key_count] * query_count, [key_count] * query_count, (), ())
    window, start, stop = query_range.window, query_range.start, query_range.stop
    evicted_count = window.get_window_start(start) - window.prefix_len
    if key_count != stop - evicted_count:
        raise ValueError(
            f"The query range with start={start} and stop={stop} attends to {stop - evicted_count} keys, "
            f"but len(slots) is {key_count}."
        )
    positions = range(start, stop)
    window_starts = [window.get_window_start(position) - evicted_count for position in positions]
    kv_ends = range(start + 1 - evicted_count, stop + 1 - evicted_count)
    slot_mapping = query_range.slots[start - evicted_count :].tolist()
    return _SequenceMetadata(window.prefix_len, window_starts, kv_ends, positions, slot_mapping)
