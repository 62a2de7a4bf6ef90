"""Tile sizes and launch options of the Triton kernels. They were selected by measurement on an H100."""

from typing import NamedTuple

import torch

_MIN_BLOCK_SIZE = 16  # The minimum size of each dimension of `tl.dot`.
_RESIDENT_PROGRAMS_PER_MULTIPROCESSOR = 2
_MIN_GRID_ATTENTION_BLOCK_KEYS = 64

# The inclusive limits of the shapes for which each tile is selected.
_SMALL_MATMUL_MAX_ROWS = 32
_NARROW_MATMUL_MAX_OUT_FEATURES = 2048
_MEDIUM_MATMUL_MAX_OUTPUT_ELEMENTS = 128 * 4096
_LARGE_MATMUL_MAX_OUTPUT_ELEMENTS = 2048 * 1280
_LARGE_MATMUL_MAX_ROWS = 64
_SMALL_EXPERT_MAX_ROWS = 8
_MEDIUM_EXPERT_MAX_ROWS = 64
_SMALL_ATTENTION_MAX_ROWS = 32
_SMALL_ATTENTION_MAX_SEQUENCES = 2
_MEDIUM_ATTENTION_MAX_ROWS = 64


class GpuProperties(NamedTuple):
    """The properties of a GPU that determine tile sizes and launch options."""

    multiprocessor_count: int
    # Hopper and its data center successors have 227 KB of shared memory, where other GPUs may have only 99 KB, and
    # support programmatic dependent launch, which starts a kernel before the previous one ends.
    has_hopper_features: bool


class TileConfig(NamedTuple):
    """The block sizes of one program, and Triton's launch options."""

    block_m: int  # Rows.
    block_n: int  # Output features in a matmul, or keys in attention.
    block_k: int  # Input features in a matmul. Attention does not use it.
    num_warps: int
    num_stages: int


def count_blocks(element_count: int, block_size: int) -> int:
    """Return `element_count / block_size`, rounded up."""
    return -(-element_count // block_size)


def pad_to_block_size(element_count: int) -> int:
    """Return the smallest valid Triton block size for `element_count`: a power of two, at least `_MIN_BLOCK_SIZE`."""
    return max(_MIN_BLOCK_SIZE, 1 << (element_count - 1).bit_length())


def _get_largest_tile(gpu: GpuProperties) -> TileConfig:
    return TileConfig(128, 256 if gpu.has_hopper_features else 128, 64, 8, 3)


def select_matmul_tile(gpu: GpuProperties, row_count: int, out_features: int, dtype: torch.dtype) -> TileConfig:
    """Return the tile for a linear layer.

    A matmul with few rows is memory-bound, so it gets narrow tiles that spread the weight over all multiprocessors.
    """
    if dtype == torch.float32:
        return TileConfig(32, 64, 32, 4, 2)
    if row_count <= _SMALL_MATMUL_MAX_ROWS:
        if out_features <= _NARROW_MATMUL_MAX_OUT_FEATURES:
            return TileConfig(16, 32, 256, 4, 4)
        return TileConfig(32, 32, 128, 4, 6)
    if row_count * out_features <= _MEDIUM_MATMUL_MAX_OUTPUT_ELEMENTS:
        return TileConfig(64, 32, 128, 4, 4)
    if row_count * out_features <= _LARGE_MATMUL_MAX_OUTPUT_ELEMENTS or row_count <= _LARGE_MATMUL_MAX_ROWS:
        return TileConfig(64, 128, 64, 4, 4)
    return _get_largest_tile(gpu)


def select_expert_tile(gpu: GpuProperties, rows_per_expert: int, dtype: torch.dtype) -> TileConfig:
    """Return the tile for a grouped matmul in which an expert has `rows_per_expert` rows on average."""
    if dtype == torch.float32:
        return TileConfig(32, 64, 32, 4, 2)
    if rows_per_expert <= _SMALL_EXPERT_MAX_ROWS:
        return TileConfig(16, 64, 128, 4, 4)
    return TileConfig(64, 128, 64, 4, 3) if rows_per_expert <= _MEDIUM_EXPERT_MAX_ROWS else _get_largest_tile(gpu)


def select_attention_tile(max_row_count: int, sequence_count: int, dtype: torch.dtype) -> TileConfig:
    """Return the tile for paged attention. `max_row_count` is `max_query_len` times the query heads per KV head."""
    if dtype == torch.float32:
        return TileConfig(16, 32, 0, 4, 1)
    if max_row_count <= _SMALL_ATTENTION_MAX_ROWS and sequence_count <= _SMALL_ATTENTION_MAX_SEQUENCES:
        return TileConfig(32, 64, 0, 2, 5)
    return TileConfig(64, 32, 0, 4, 5) if max_row_count <= _MEDIUM_ATTENTION_MAX_ROWS else TileConfig(64, 64, 0, 4, 3)


def get_resident_program_count(gpu: GpuProperties) -> int:
    """Return the number of concurrent attention programs that saturates the GPU's memory bandwidth."""
    return _RESIDENT_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessor_count


def select_grid_attention_tile(grid_size: int, dtype: torch.dtype) -> TileConfig:
    """Return the tile for attention in a grid of `grid_size` x `grid_size` tokens. Its keys are whole padded rows."""
    block_n = max(_MIN_GRID_ATTENTION_BLOCK_KEYS, pad_to_block_size(grid_size))
    return TileConfig(32, block_n, 0, 4, 1) if dtype == torch.float32 else TileConfig(64, block_n, 0, 4, 3)
