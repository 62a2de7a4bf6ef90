"""The launch arguments that the CPU attention kernels share."""

from typing import NamedTuple

import torch
from torch import Tensor

from longread_kernels.attention_metadata import AttentionMetadata


class AttentionArgs(NamedTuple):
    """The arguments of one attention launch. A field named after a tensor is its address; strides are in elements."""

    out: int
    queries: int
    query_token_stride: int
    query_head_stride: int
    keys: int
    key_slot_stride: int
    key_head_stride: int
    values: int
    value_slot_stride: int
    value_head_stride: int
    sequence_count: int
    kv_head_count: int
    group_size: int  # Query heads per KV head.
    head_dim: int
    qo_indptr: int
    kv_indptr: int
    kv_indices: int
    prefix_lens: int
    window_starts: int
    kv_ends: int
    rel_pos_terms: int
    grid_size: int  # The side length in tokens of each grid with a relative position bias, or 0 without a bias.


def prepare_attention_args(
    metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor, rel_pos_terms: Tensor | None = None
) -> tuple[Tensor, tuple[int, ...]]:
    """Return an uninitialized output, [token_count, head_count * head_dim], and the fields of `AttentionArgs`.

    The fields are a plain tuple, which Numba dispatches on much faster than a named tuple. They hold raw addresses, so
    the caller must keep all the tensors alive until the kernel returns.
    """
    token_count, head_count, head_dim = queries.shape
    _, kv_head_count, key_head_dim = keys.shape
    assert token_count == metadata.kv_ends.shape[0]
    assert head_dim == key_head_dim
    assert head_count % kv_head_count == 0
    assert keys.shape == values.shape
    out = torch.empty(token_count, head_count * head_dim, dtype=queries.dtype)
    packed_args = [out.data_ptr()]
    for tensor in (queries, keys, values):
        token_stride, head_stride, dim_stride = tensor.stride()
        assert (dim_stride, tensor.dtype) == (1, out.dtype)
        packed_args += (tensor.data_ptr(), token_stride, head_stride)
    packed_args += (metadata.prefix_lens.shape[0], kv_head_count, head_count // kv_head_count, head_dim)
    index_tensors = (
        metadata.qo_indptr,
        metadata.kv_indptr,
        metadata.kv_indices,
        metadata.prefix_lens,
        metadata.window_starts,
        metadata.kv_ends,
    )
    packed_args += (tensor.data_ptr() for tensor in index_tensors)
    packed_args += (0, 0) if rel_pos_terms is None else (rel_pos_terms.data_ptr(), rel_pos_terms.shape[-1] // 4)
    return out, tuple(packed_args)
