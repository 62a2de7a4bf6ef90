"""One output tile of a matmul with a fused bias and activation, shared by linear layers and experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longread_kernels.operators import Activation

_GELU = tl.constexpr(int(Activation.GELU))
_GELU_TANH = tl.constexpr(int(Activation.GELU_TANH))
_QUICK_GELU = tl.constexpr(int(Activation.QUICK_GELU))
_SWIGLU = tl.constexpr(int(Activation.SWIGLU))


def interleave_gate_up(weight: Tensor, activation: Activation, dim: int) -> Tensor:
    """Return `weight` as a contiguous tensor. For SwiGLU, interleave its gate and up projection halves along `dim`.

    One thread then holds the accumulators of both a gate and its up projection.
    """
    if activation is Activation.SWIGLU:
        return torch.stack(weight.chunk(2, dim), dim + 1).flatten(dim, dim + 1)
    return weight.contiguous()


@triton.jit
def compute_matmul_tile(
    x_row_pointers: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    activation: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Multiply the rows at `x_row_pointers` by block `program_id(1)` of the rows of `weight`, and apply the epilogue.

    Return the float32 tile after `bias` and `activation`, its output column indices as a row vector, and the width of
    the whole output. SwiGLU halves both widths. The caller must mask the columns at or beyond the output's width.
    """
    columns = tl.program_id(1) * block_n + tl.arange(0, block_n)
    k_offsets = tl.arange(0, block_k)
    clamped_columns = tl.minimum(columns, out_features - 1)
    x_pointers = x_row_pointers[:, None] + k_offsets[None, :]
    weight_pointers = weight + clamped_columns[None, :] * in_features + k_offsets[:, None]
    y = tl.zeros((x_row_pointers.shape[0], block_n), tl.float32)
    for k_start in range(0, in_features, block_k):
        k_mask = k_offsets < in_features - k_start
        x_block = tl.load(x_pointers, k_mask[None, :], 0.0)
        weight_block = tl.load(weight_pointers, k_mask[:, None], 0.0)
        y = tl.dot(x_block, weight_block, y, input_precision="ieee")
        x_pointers += block_k
        weight_pointers += block_k
    if bias is not None:
        y += tl.load(bias + clamped_columns)[None, :]
    if activation == _GELU:
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif activation == _GELU_TANH:
        y *= tl.sigmoid(y * (1.5957691216057308 + 0.07135481627260025 * y * y))
    elif activation == _QUICK_GELU:
        y *= tl.sigmoid(1.702 * y)
    if activation == _SWIGLU:
        gate, up = tl.split(tl.reshape(y, (x_row_pointers.shape[0], block_n // 2, 2)))
        y = gate * tl.sigmoid(gate) * up
        columns = tl.program_id(1) * (block_n // 2) + tl.arange(0, block_n // 2)
        out_features = out_features // 2
    return y, columns[None, :], out_features
