"""Conversion of `AttentionMetadata` to FlashInfer's arguments: a page size of one token, and a flattened mask."""

from typing import NamedTuple

import torch
from torch import Tensor

from longread_kernels.attention_metadata import AttentionMetadata


class FlashInferMetadata(NamedTuple):
    """Arguments of `BatchPrefillWithPagedKVCacheWrapper.plan`. The first four are its leading positional arguments."""

    qo_indptr: Tensor
    paged_kv_indptr: Tensor
    paged_kv_indices: Tensor
    paged_kv_last_page_len: Tensor
    # Each query's boolean mask over its sequence's keys, concatenated. None if the causal mask is equivalent.
    custom_mask: Tensor | None


def build_flashinfer_metadata(metadata: AttentionMetadata) -> FlashInferMetadata:
    """Convert the `metadata` of a causal batch. This synchronizes with the device.

    FlashInfer's causal mask aligns a sequence's last query with its last key, as `CausalQueryRange` does. A custom mask
    is therefore needed only if some query must skip keys between the prefix and its window.
    """
    sequence_indices = torch.repeat_interleave(metadata.qo_indptr.diff())
    prefix_lens = metadata.prefix_lens[sequence_indices]
    mask = None
    if (metadata.window_starts > prefix_lens).any():
        key_counts = metadata.kv_indptr.diff()[sequence_indices]
        query_indices = torch.repeat_interleave(key_counts)  # One for each mask entry.
        mask_offsets = key_counts.cumsum(0) - key_counts
        key_indices = torch.arange(len(query_indices), device=query_indices.device) - mask_offsets[query_indices]
        is_causal = key_indices < metadata.kv_ends[query_indices]
        is_in_prefix = key_indices < prefix_lens[query_indices]
        is_in_window = key_indices >= metadata.window_starts[query_indices]
        mask = is_causal & (is_in_prefix | is_in_window)
    return FlashInferMetadata(
        metadata.qo_indptr, metadata.kv_indptr, metadata.kv_indices, torch.ones_like(metadata.prefix_lens), mask
    )
