"""SAM's attention within square grids of tokens, without materializing the relative position bias.

The bias is a term for the key's grid row plus a term for its grid column. A block of keys consists of complete grid
rows, so the column terms are the same in every block and stay in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from longread_kernels.gpu import tiling
from longread_kernels.gpu.softmax import INITIAL_ROW_MAX, LOG2_E, update_online_softmax
from longread_kernels.reference import compute_rel_pos_terms


def compute_grid_attention(qkv: Tensor, rel_pos_embeddings: Tensor) -> Tensor:
    """Run `Operators.compute_grid_attention`. `qkv` must be contiguous."""
    grid_count, token_count, _, head_count, head_dim = qkv.shape
    grid_size = (rel_pos_embeddings.shape[1] + 1) // 2
    assert (qkv.is_contiguous(), token_count) == (True, grid_size * grid_size)
    rel_pos_terms = compute_rel_pos_terms(qkv[:, :, 0], rel_pos_embeddings)
    out = qkv.new_empty(grid_count, token_count, head_count * head_dim)
    tile = tiling.select_grid_attention_tile(grid_size, qkv.dtype)
    sizes = head_count, grid_size, tiling.pad_to_block_size(grid_size), head_dim, tiling.pad_to_block_size(head_dim)
    args = qkv, rel_pos_terms, out, head_dim**-0.5, *sizes, tile.block_m, tile.block_n
    launch_grid = tiling.count_blocks(token_count, tile.block_m), head_count, grid_count
    _grid_attention_kernel[launch_grid](*args, num_warps=tile.num_warps, num_stages=tile.num_stages)
    return out


@triton.jit
def _grid_attention_kernel(
    qkv: tl.tensor,
    rel_pos_terms: tl.tensor,
    out: tl.tensor,
    softmax_scale: tl.tensor,
    head_count: tl.constexpr,
    grid_size: tl.constexpr,
    padded_grid_size: tl.constexpr,
    head_dim: tl.constexpr,
    block_d: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    """Compute attention for `block_m` queries of one head in one token grid. The launch grid is (tiles, heads, grids).

    A block of `block_n` keys consists of grid rows, each padded to `padded_grid_size`. Padding keys get a bias of -inf.
    """
    head = tl.program_id(1)
    first_token = tl.program_id(2).to(tl.int64) * (grid_size * grid_size)
    rows = tl.program_id(0) * block_m + tl.arange(0, block_m)
    dims = tl.arange(0, block_d)[None, :]
    tokens = tl.minimum(rows, grid_size * grid_size - 1)
    head_qkv = qkv + (first_token * 3 * head_count + head) * head_dim
    q = tl.load(head_qkv + tokens[:, None] * (3 * head_count * head_dim) + dims, dims < head_dim, 0.0)
    zero_offset_terms = rel_pos_terms + ((first_token + tokens) * head_count + head) * (4 * grid_size) + grid_size - 1
    vertical_terms = zero_offset_terms + tokens // grid_size
    horizontal_terms = zero_offset_terms + 2 * grid_size + tokens % grid_size
    key_y_offsets = tl.arange(0, block_n) // padded_grid_size
    key_x = tl.arange(0, block_n) % padded_grid_size
    horizontal_bias = tl.load(horizontal_terms[:, None] - key_x[None, :], key_x[None, :] < grid_size, -float("inf"))
    horizontal_bias = horizontal_bias.to(tl.float32) * LOG2_E

    row_max = tl.full((block_m,), INITIAL_ROW_MAX, tl.float32)
    row_sum = tl.zeros((block_m,), tl.float32)
    accumulator = tl.zeros((block_m, block_d), tl.float32)
    for first_y in range(0, grid_size, block_n // padded_grid_size):
        key_tokens = tl.minimum((first_y + key_y_offsets) * grid_size + key_x, grid_size * grid_size - 1)
        qkv_pointers = head_qkv + key_tokens[:, None] * (3 * head_count * head_dim) + dims
        k = tl.load(qkv_pointers + head_count * head_dim, dims < head_dim, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        key_y = first_y + tl.arange(0, block_n // padded_grid_size)[None, :]
        vertical_bias = tl.load(vertical_terms[:, None] - key_y, key_y < grid_size, -float("inf"))
        vertical_bias = vertical_bias.to(tl.float32) * LOG2_E
        if block_n > padded_grid_size:
            repeated_bias = tl.broadcast_to(
                vertical_bias[:, :, None], (block_m, block_n // padded_grid_size, padded_grid_size)
            )
            vertical_bias = tl.reshape(repeated_bias, (block_m, block_n))
        scores = scores * (softmax_scale * LOG2_E) + horizontal_bias + vertical_bias
        v = tl.load(qkv_pointers + 2 * head_count * head_dim, dims < head_dim, 0.0)
        row_max, row_sum, accumulator = update_online_softmax(scores, v, row_max, row_sum, accumulator)
    out_pointers = out + ((first_token + rows[:, None]) * head_count + head) * head_dim + dims
    tl.store(out_pointers, accumulator / row_sum[:, None], (rows[:, None] < grid_size * grid_size) & (dims < head_dim))
