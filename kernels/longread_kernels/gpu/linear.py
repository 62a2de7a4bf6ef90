"""Linear layers, with the bias, the activation and the residual addition fused into the matmul."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longread_kernels.gpu import tiling
from longread_kernels.gpu.matmul_tile import compute_matmul_tile, interleave_gate_up
from longread_kernels.operators import Activation

# This many row tiles are multiplied by the weight together, so that both the rows and the weight stay in L2.
_GROUP_SIZE_M = 8


class FusedLinear:
    """The Triton implementation of `Linear`. `weight` and `bias` must already be on the device."""

    def __init__(self, gpu: tiling.GpuProperties, weight: Tensor, bias: Tensor | None, activation: Activation) -> None:
        self._weight = interleave_gate_up(weight, activation, 0)
        self._activation = int(activation)
        self._gpu = gpu
        self._bias = None if bias is None else interleave_gate_up(bias, activation, 0)
        self._out_width = len(weight) // 2 if activation is Activation.SWIGLU else len(weight)

    def __call__(self, x: Tensor) -> Tensor:
        return self._launch_kernel(x, x.new_empty(x.shape[0], self._out_width), accumulate=False)

    def forward_float32(self, x: Tensor) -> Tensor:
        return self._launch_kernel(x, x.new_empty(x.shape[0], self._out_width, dtype=torch.float32), accumulate=False)

    def add_to_residual(self, residual: Tensor, x: Tensor) -> None:
        assert (residual.shape, residual.is_contiguous()) == ((x.shape[0], self._out_width), True)
        self._launch_kernel(x, residual, accumulate=True)

    def _launch_kernel(self, x: Tensor, out: Tensor, *, accumulate: bool) -> Tensor:
        """Store the layer's output for `x` to `out`, or add it if `accumulate` is set, and return `out`."""
        row_count = x.shape[0]
        out_features, in_features = self._weight.shape
        assert (x.shape[1], x.dtype, x.is_contiguous()) == (in_features, self._weight.dtype, True)
        tile = tiling.select_matmul_tile(self._gpu, row_count, out_features, x.dtype)
        row_tile_count = tiling.count_blocks(row_count, tile.block_m)
        if row_tile_count:
            column_tile_count = tiling.count_blocks(out_features, tile.block_n)
            group_count = tiling.count_blocks(row_tile_count, _GROUP_SIZE_M)
            grid = min(row_tile_count, _GROUP_SIZE_M), column_tile_count, group_count
            args = x, self._weight, self._bias, out, row_count, in_features, out_features
            constants = self._activation, accumulate, tile.block_m, tile.block_n, tile.block_k
            _linear_kernel[grid](*args, *constants, num_warps=tile.num_warps, num_stages=tile.num_stages)
        return out


@triton.jit(do_not_specialize=["row_count"])
def _linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    activation: tl.constexpr,
    accumulate: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    """Compute one output tile. The grid is (row tiles in a group, column tiles, groups of row tiles)."""
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * block_m
    if first_row < row_count:
        rows = (first_row + tl.arange(0, block_m)).to(tl.int64)
        x_row_pointers = x + tl.minimum(rows, row_count - 1) * in_features
        y, columns, out_width = compute_matmul_tile(
            x_row_pointers, weight, bias, in_features, out_features, activation, block_n, block_k
        )
        out_pointers = out + rows[:, None] * out_width + columns
        mask = (rows[:, None] < row_count) & (columns < out_width)
        if accumulate:
            y += tl.load(out_pointers, mask)
        tl.store(out_pointers, y, mask)
