"""Paged R-SWA attention: one kernel for prefill, decode and draft verification.

A row is one query head of one token. A program processes a tile of the rows that share a KV head, so each key is read
once for all the tokens of a draft. A sequence with a large fraction of the batch's keys is split along its keys among
several programs (split-KV), and a second kernel merges their partial outputs. Each sequence's split count is computed
on the device, so one CUDA graph serves all sequence lengths.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.gpu import tiling
from longread_kernels.gpu.softmax import INITIAL_ROW_MAX, LOG2_E, update_online_softmax

_MAX_SPLIT_COUNT = 32
_MAX_PROGRAM_COUNT = 4096  # Limits a split-KV launch, in which most programs may have no work.
_ZERO_FILL_BLOCK_SIZE = tl.constexpr(1024)


def compute_attention(
    metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor, gpu: tiling.GpuProperties
) -> Tensor:
    """Run `Operators.compute_attention`. The output of a padding row, beyond the queries in `metadata`, is zero."""
    token_count, head_count, head_dim = queries.shape
    kv_head_count = keys.shape[1]
    sequence_count = metadata.prefix_lens.shape[0]
    assert (queries.stride(2), keys.stride(2), keys.stride(), head_count % kv_head_count) == (1, 1, values.stride(), 0)
    group_size = head_count // kv_head_count
    max_row_count = metadata.max_query_len * group_size
    tile = tiling.select_attention_tile(max_row_count, sequence_count, queries.dtype)
    row_tile_count = tiling.count_blocks(max_row_count, tile.block_m)
    programs_per_split = row_tile_count * kv_head_count
    split_budget = tiling.get_resident_program_count(gpu) // programs_per_split
    splits_within_program_limit = _MAX_PROGRAM_COUNT // (programs_per_split * sequence_count)
    max_split_count = max(1, min(split_budget, _MAX_SPLIT_COUNT, splits_within_program_limit))

    out = queries.new_empty(token_count, head_count * head_dim)
    partial_out = partial_lse = None
    if max_split_count > 1:
        partial_out = out.new_empty(token_count * head_count, max_split_count, head_dim, dtype=torch.float32)
        partial_lse = partial_out.new_empty(token_count * head_count, max_split_count)
    # Split-KV launches are so short that the gaps between kernels matter, so they use programmatic dependent launch.
    use_pdl = gpu.has_hopper_features and max_split_count > 1
    outputs = out, partial_out, partial_lse
    split_args = metadata.qo_indptr, metadata.kv_indptr, sequence_count, split_budget, max_split_count
    shared_args = *outputs, *split_args, head_count, head_dim, tiling.pad_to_block_size(head_dim), use_pdl
    indices = metadata.kv_indices, metadata.prefix_lens, metadata.window_starts, metadata.kv_ends
    strides = *queries.stride()[:2], *keys.stride()[:2]
    args = (
        queries,
        keys,
        values,
        *indices,
        token_count,
        *strides,
        head_dim**-0.5,
        group_size,
        tile.block_m,
        tile.block_n,
    )
    grid = row_tile_count * max_split_count, kv_head_count, sequence_count + 1
    _attention_kernel[grid](
        *shared_args, *args, num_warps=tile.num_warps, num_stages=tile.num_stages, launch_pdl=use_pdl
    )
    if max_split_count > 1:
        merge_grid = min(metadata.max_query_len * head_count, _MAX_PROGRAM_COUNT // sequence_count), sequence_count
        _merge_splits_kernel[merge_grid](*shared_args, _MAX_SPLIT_COUNT, launch_pdl=use_pdl)
    return out


@triton.jit
def _count_splits(
    sequence: tl.tensor,
    kv_indptr: tl.tensor,
    sequence_count: tl.tensor,
    split_budget: tl.tensor,
    max_split_count: tl.tensor,
) -> tl.tensor:
    """Return `split_budget` times the fraction of the batch's keys in `sequence`, clamped to [1, max_split_count]."""
    key_count = tl.load(kv_indptr + sequence + 1) - tl.load(kv_indptr + sequence)
    return tl.maximum(1, tl.minimum(max_split_count, key_count * split_budget // tl.load(kv_indptr + sequence_count)))


@triton.jit
def _wait_for_previous_kernel(use_pdl: tl.constexpr) -> None:
    """With programmatic dependent launch, wait until the previous kernel has finished, and let the next one start.

    Before this call, a kernel may read only the attention metadata.
    """
    if use_pdl:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _zero_padding_rows(out: tl.tensor, start: tl.tensor, stop: tl.tensor) -> None:
    """Zero the elements `out[start:stop]`, so that all padding rows are routed to the same experts.

    The programs on the first two grid axes share the work.
    """
    program_index = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    program_count = tl.num_programs(0) * tl.num_programs(1)
    for block_start in range(
        start + program_index * _ZERO_FILL_BLOCK_SIZE, stop, program_count * _ZERO_FILL_BLOCK_SIZE
    ):
        offsets = block_start + tl.arange(0, _ZERO_FILL_BLOCK_SIZE)
        tl.store(out + offsets, 0.0, offsets < stop)


@triton.jit(do_not_specialize=["sequence_count", "split_budget", "max_split_count", "padded_token_count"])
def _attention_kernel(
    out: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    qo_indptr: tl.tensor,
    kv_indptr: tl.tensor,
    sequence_count: tl.tensor,
    split_budget: tl.tensor,
    max_split_count: tl.tensor,
    head_count: tl.constexpr,
    head_dim: tl.constexpr,
    block_d: tl.constexpr,
    use_pdl: tl.constexpr,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_indices: tl.tensor,
    prefix_lens: tl.tensor,
    window_starts: tl.tensor,
    kv_ends: tl.tensor,
    padded_token_count: tl.tensor,
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    kv_slot_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    softmax_scale: tl.tensor,
    group_size: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    """Compute attention for `block_m` rows over one split of a sequence's keys, `block_n` keys at a time.

    The grid is (row tiles * max_split_count, KV heads, sequence_count + 1); the extra sequence zeroes the padding rows.
    A sequence with one split writes to `out`. Any other writes its normalized output to `partial_out` and its base-2
    log-sum-exp to `partial_lse`.
    """
    split = tl.program_id(0) % max_split_count
    kv_head = tl.program_id(1)
    sequence = tl.program_id(2)
    first_token = tl.load(qo_indptr + sequence)
    first_row = tl.program_id(0) // max_split_count * block_m
    if sequence == sequence_count:
        _wait_for_previous_kernel(use_pdl)
        _zero_padding_rows(out, first_token * head_count * head_dim, padded_token_count * head_count * head_dim)
        return
    row_count = (tl.load(qo_indptr + sequence + 1) - first_token) * group_size
    split_count = _count_splits(sequence, kv_indptr, sequence_count, split_budget, max_split_count)
    if (first_row >= row_count) | (split >= split_count):
        return

    rows = first_row + tl.arange(0, block_m)
    dims = tl.arange(0, block_d)[None, :]
    tokens = (first_token + tl.minimum(rows, row_count - 1) // group_size).to(tl.int64)
    heads = kv_head * group_size + rows % group_size
    prefix_len = tl.load(prefix_lens + sequence)
    window_start = tl.load(window_starts + tokens)
    kv_end = tl.load(kv_ends + tokens)
    # The tile's last row has the largest KV end.
    max_kv_end = tl.load(kv_ends + first_token + (tl.minimum(first_row + block_m, row_count) - 1) // group_size)
    keys_per_split = tl.cdiv(max_kv_end, split_count * block_n) * block_n
    key_stop = tl.minimum(max_kv_end, (split + 1) * keys_per_split)
    sequence_kv_indices = kv_indices + tl.load(kv_indptr + sequence)
    _wait_for_previous_kernel(use_pdl)

    q = tl.load(
        queries + (tokens * query_token_stride + heads * query_head_stride)[:, None] + dims, dims < head_dim, 0.0
    )
    row_max = tl.full((block_m,), INITIAL_ROW_MAX, tl.float32)
    row_sum = tl.zeros((block_m,), tl.float32)
    accumulator = tl.zeros((block_m, block_d), tl.float32)
    for key_start in range(split * keys_per_split, key_stop, block_n):
        key_indices = key_start + tl.arange(0, block_n)
        slots = tl.load(sequence_kv_indices + tl.minimum(key_indices, key_stop - 1)).to(tl.int64)
        kv_offsets = kv_head.to(tl.int64) * kv_head_stride + slots[:, None] * kv_slot_stride + dims
        k = tl.load(keys + kv_offsets, dims < head_dim, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        is_causal = key_indices[None, :] < kv_end[:, None]
        is_in_prefix = key_indices[None, :] < prefix_len
        is_in_window = key_indices[None, :] >= window_start[:, None]
        scores = tl.where(is_causal & (is_in_prefix | is_in_window), scores * (softmax_scale * LOG2_E), -float("inf"))
        v = tl.load(values + kv_offsets, dims < head_dim, 0.0)
        row_max, row_sum, accumulator = update_online_softmax(scores, v, row_max, row_sum, accumulator)

    row_sum = tl.maximum(row_sum, 1.0)  # The sum is below 1 only for a row that is fully masked in this split.
    result = accumulator / row_sum[:, None]
    out_rows = tokens * head_count + heads
    out_mask = (rows[:, None] < row_count) & (dims < head_dim)
    if split_count == 1:
        tl.store(out + out_rows[:, None] * head_dim + dims, result, out_mask)
    elif partial_out is not None:
        tl.store(partial_out + (out_rows * max_split_count + split)[:, None] * head_dim + dims, result, out_mask)
        tl.store(partial_lse + out_rows * max_split_count + split, row_max + tl.log2(row_sum), rows < row_count)


@triton.jit(do_not_specialize=["sequence_count", "split_budget", "max_split_count"])
def _merge_splits_kernel(
    out: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    qo_indptr: tl.tensor,
    kv_indptr: tl.tensor,
    sequence_count: tl.tensor,
    split_budget: tl.tensor,
    max_split_count: tl.tensor,
    head_count: tl.constexpr,
    head_dim: tl.constexpr,
    block_d: tl.constexpr,
    use_pdl: tl.constexpr,
    block_splits: tl.constexpr,
) -> None:
    """Write to `out` the average of each row's `partial_out`, weighted by the softmax of its `partial_lse`.

    The grid is (programs that share a sequence's rows, sequence_count). A sequence with one split is skipped.
    """
    sequence = tl.program_id(1)
    splits = tl.arange(0, block_splits)
    dims = tl.arange(0, block_d)
    row_start = tl.load(qo_indptr + sequence) * head_count
    row_stop = tl.load(qo_indptr + sequence + 1) * head_count
    split_count = _count_splits(sequence, kv_indptr, sequence_count, split_budget, max_split_count)
    _wait_for_previous_kernel(use_pdl)
    if split_count > 1:
        for row in range(row_start + tl.program_id(0), row_stop, tl.num_programs(0)):
            lse = tl.load(partial_lse + row * max_split_count + splits, splits < split_count, INITIAL_ROW_MAX)
            mask = (splits[:, None] < split_count) & (dims[None, :] < head_dim)
            pointers = partial_out + (row * max_split_count + splits)[:, None] * head_dim + dims[None, :]
            partials = tl.load(pointers, mask, 0.0)
            weights = tl.exp2(lse - tl.max(lse))
            out_pointers = out + row * head_dim + dims
            tl.store(out_pointers, tl.sum(partials * weights[:, None], 0) / tl.sum(weights), dims < head_dim)
