"""Linear layers on packed weights, with the bias, the activation and the residual addition fused into the matmul.

A weight is split into panels of `PANEL_WIDTH` output features. Each panel is contiguous, and small enough to stay in L2
while all input rows are multiplied by it. The next panel is prefetched meanwhile, so a few dozen rows cost little more
than streaming the weights from memory once.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longread_kernels.cpu.fixed_point import quantize_weight_int16
from longread_kernels.cpu.int8 import HADAMARD_SIZE, quantize_weight_uint8
from longread_kernels.cpu.jit import DTYPE_TAGS, HAS_BFLOAT16
from longread_kernels.cpu.linear_kernel import ADD_TO_RESIDUAL, STORE_FLOAT32, STORE_WORKING_DTYPE, run_linear_kernel
from longread_kernels.cpu.matmul_tile import PANEL_WIDTH
from longread_kernels.operators import Activation


class LinearFormat(NamedTuple):
    """The dtype of a layer's input rows, and whether the matmul runs in int8."""

    dtype: torch.dtype
    use_int8: bool = False

    @property
    def is_quantized(self) -> bool:
        """Whether the operands are integers: int8, or int16 for bfloat16 on a CPU without bfloat16 instructions."""
        return self.use_int8 or (self.dtype == torch.bfloat16 and not HAS_BFLOAT16)

    def count_words_per_row(self, in_features: int) -> int:
        """Return the number of 32-bit words in an operand row of `in_features` values, including int8's padding."""
        if self.use_int8:
            return (in_features + -in_features % HADAMARD_SIZE) // 4
        return in_features * self.dtype.itemsize // 4

    def convert_weight(self, weight: Tensor, worker_count: int) -> tuple[Tensor, Tensor]:
        """Return `weight` in the matmul's operand type, and its row scales, [out_features, 1]: ones if unquantized."""
        weight = weight.to(self.dtype)
        if self.use_int8:
            return quantize_weight_uint8(weight, worker_count)
        return quantize_weight_int16(weight) if self.is_quantized else (weight, torch.ones(len(weight), 1))


class PackedLinear:
    """The CPU implementation of `Linear`, extended to a grouped matmul. A plain layer has one group."""

    def __init__(
        self,
        weights: Tensor,
        bias: Tensor | None,
        activation: Activation,
        linear_format: LinearFormat,
        worker_count: int,
    ) -> None:
        """Pack a copy of `weights`, [group_count, out_features, in_features]. All groups share `bias`.

        Raise `ValueError` if the dtype is bfloat16 and `in_features` is odd.
        """
        group_count, weight_row_count, self._in_features = weights.shape
        if self._in_features % (4 // linear_format.dtype.itemsize):
            raise ValueError(f"in_features must be even for a bfloat16 linear layer; got {self._in_features}")
        is_gated = activation is Activation.SWIGLU
        self._out_features = weight_row_count // 2 if is_gated else weight_row_count
        self._worker_count = worker_count
        self._format = linear_format
        self._dtype_tag = DTYPE_TAGS[linear_format.dtype]
        self._operand_tag = np.int8(0) if linear_format.use_int8 else self._dtype_tag

        bias_column = torch.zeros(weight_row_count, 1) if bias is None else bias.float()[:, None]
        bias_panels = _split_into_panels(bias_column, is_gated)
        panel_count = len(bias_panels)
        self._words_per_row = linear_format.count_words_per_row(self._in_features)
        self._weight = torch.empty(group_count, panel_count, self._words_per_row, PANEL_WIDTH, dtype=torch.int32)
        self._affine = torch.empty(group_count, panel_count, 2, PANEL_WIDTH, 1)
        for group, group_weight in enumerate(weights):
            converted_weight, scales = linear_format.convert_weight(group_weight, worker_count)
            self._weight[group] = _split_into_panels(converted_weight, is_gated).view(torch.int32).transpose(1, 2)
            self._affine[group] = torch.stack([bias_panels, _split_into_panels(scales, is_gated)], dim=1)
        sizes = panel_count, self._in_features, self._words_per_row, self._out_features
        self._layer_args = (self._weight.data_ptr(), self._affine.data_ptr(), *sizes, int(activation))

    def __call__(self, x: Tensor, group_row_counts: Tensor | None = None) -> Tensor:
        """Return the layer's output in the dtype of `x`.

        With several groups, the rows of `x` are sorted by group, and `group_row_counts` gives each group's row count.
        """
        out = torch.empty(x.shape[0], self._out_features, dtype=x.dtype)
        return self._launch_kernel(x, out, STORE_WORKING_DTYPE, group_row_counts)

    def forward_float32(self, x: Tensor, group_row_counts: Tensor | None = None) -> Tensor:
        """Return the same output as `__call__`, in float32."""
        out = torch.empty(x.shape[0], self._out_features, dtype=torch.float32)
        return self._launch_kernel(x, out, STORE_FLOAT32, group_row_counts)

    def add_to_residual(self, residual: Tensor, x: Tensor) -> None:
        assert residual.shape == (x.shape[0], self._out_features)
        assert residual.dtype == torch.float32
        assert residual.is_contiguous()
        self._launch_kernel(x, residual, ADD_TO_RESIDUAL, None)

    def _launch_kernel(self, x: Tensor, out: Tensor, output_mode: int, group_row_counts: Tensor | None) -> Tensor:
        """Store or add the layer's output for `x` to `out`, as `output_mode` specifies, and return `out`."""
        row_count, in_features = x.shape
        assert (in_features, x.dtype, x.is_contiguous()) == (self._in_features, self._format.dtype, True)
        # A quantized operand is followed in the same buffer by two float32 terms for each row.
        is_quantized = self._format.is_quantized
        operand = torch.empty(row_count * (self._words_per_row + 2), dtype=torch.int32) if is_quantized else x
        row_terms_address = operand.data_ptr() + 4 * row_count * self._words_per_row
        addresses = x.data_ptr(), operand.data_ptr(), row_terms_address, out.data_ptr()
        packed_args = (*addresses, row_count, output_mode, *self._layer_args)
        row_counts = np.array([row_count]) if group_row_counts is None else group_row_counts.numpy()
        run_linear_kernel(self._dtype_tag, self._operand_tag, packed_args, row_counts, self._worker_count)
        return out


def _split_into_panels(weight: Tensor, is_gated: bool) -> Tensor:
    """Return the rows of `weight` as [panel_count, PANEL_WIDTH, column_count], padded with rows of zeros.

    If `is_gated`, the first half of each panel has gate rows, and the second half has the matching up projection rows.
    """
    projections = weight.chunk(2) if is_gated else (weight,)
    width = PANEL_WIDTH // len(projections)
    padded_projections = (functional.pad(x, (0, 0, 0, -len(x) % width)) for x in projections)
    return torch.cat([x.unflatten(0, (-1, width)) for x in padded_projections], dim=1)
