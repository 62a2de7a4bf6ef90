"""An int8 LM head whose argmax is exact.

By Cauchy-Schwarz, quantization changes a logit by at most the sum of each operand's norm times the norm of the other's
quantization error. Every logit that could be the maximum within that bound is recomputed from the bfloat16 weights.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from longread_kernels.cpu.int8 import HADAMARD_SIZE, quantize_row_int8
from longread_kernels.cpu.jit import WorkerIndex, compile_helper, compile_parallel_kernel, get_worker_range, round_up
from longread_kernels.cpu.linear import LinearFormat, PackedLinear
from longread_kernels.cpu.llvm_ir import LANES
from longread_kernels.cpu.rowwise import find_argmax
from longread_kernels.cpu.simd import (
    Pointer,
    allocate_scratch,
    compute_fma,
    load_vector,
    make_pointer,
    offset_pointer,
    reduce_max,
    reduce_sum,
    splat_scalar,
)
from longread_kernels.operators import Activation


class Int8LMHead:
    """An `LMHead` that keeps its weight, [vocab_size, hidden_size], in both int8 and bfloat16."""

    def __init__(self, weight: Tensor, worker_count: int) -> None:
        self._weight = weight.to(torch.bfloat16).contiguous()
        self._worker_count = worker_count
        int8_format = LinearFormat(torch.bfloat16, use_int8=True)
        self._int8_linear = PackedLinear(self._weight[None], None, Activation.NONE, int8_format, worker_count)
        self._norms = torch.empty(2, len(weight))  # Each weight row's norm, then the bound on its error's norm.
        _weight_norms_kernel((self._weight.data_ptr(), self._norms.data_ptr(), *weight.shape), worker_count)

    def __call__(self, x: Tensor) -> Tensor:
        """Return float32 logits for the bfloat16 rows `x`. Logits that cannot be the maximum have int8 precision."""
        logits = self._int8_linear.forward_float32(x)
        addresses = (tensor.data_ptr() for tensor in (x, logits, self._weight, self._norms))
        _refine_logits_kernel((*addresses, len(x), *self._weight.shape), self._worker_count)
        return logits


@compile_helper
def _compute_dot_product(x: Pointer, y: Pointer, element_count: int) -> np.float32:
    sums = splat_scalar(0.0)
    for i in range(0, element_count, LANES):
        sums = compute_fma(load_vector(x, i, element_count - i), load_vector(y, i, element_count - i), sums)
    product: np.float32 = reduce_sum(sums)
    return product


@compile_helper
def _compute_row_norms(row: Pointer, element_count: int) -> tuple[float, float]:
    """Return the Euclidean norm of `row`, and an upper bound on the norm of its int8 quantization error."""
    padded_width = round_up(element_count, HADAMARD_SIZE)
    quantized = allocate_scratch(padded_width, np.int8(0))
    workspace = allocate_scratch(padded_width, np.float32(0))
    scale, _ = quantize_row_int8(row, element_count, quantized, workspace)
    return np.sqrt(_compute_dot_product(row, row, element_count)), 0.5 * scale * np.sqrt(padded_width)


@compile_helper
def _compute_weight_norms(packed_args: tuple[int, ...], worker_index: WorkerIndex, worker_count: int) -> None:
    """Store the results of `_compute_row_norms` for this worker's weight rows in `norms`, [2, vocab_size]."""
    weight_address, norms_address, vocab_size, hidden_size = packed_args
    norms = make_pointer(norms_address, np.float32(0))
    token_start, token_stop = get_worker_range(vocab_size, worker_index, worker_count)
    for token_id in range(token_start, token_stop):
        weight_row = offset_pointer(make_pointer(weight_address, np.uint16(0)), token_id * hidden_size)
        norms[token_id], norms[vocab_size + token_id] = _compute_row_norms(weight_row, hidden_size)


@compile_helper
def _refine_row(
    x: Pointer, logits: Pointer, weight: Pointer, norms: Pointer, vocab_size: int, hidden_size: int
) -> None:
    """Recompute from `x` and the bfloat16 `weight` each of one row's int8 `logits` that could be the maximum.

    `norms` is [2, vocab_size]: each weight row's norm, then the bound on the norm of its quantization error.
    """
    x_norm, x_error = _compute_row_norms(x, hidden_size)
    quantized_norm = x_norm + x_error  # An upper bound on the norm of the quantized `x`.
    int8_argmax = find_argmax(logits, vocab_size)
    # Any exact logit is a lower bound on the exact maximum.
    lower_bound = _compute_dot_product(x, offset_pointer(weight, int8_argmax * hidden_size), hidden_size)
    for i in range(0, vocab_size, LANES):
        weight_norms = load_vector(norms, i, vocab_size - i)
        upper_bounds = compute_fma(weight_norms, splat_scalar(x_error), load_vector(logits, i, vocab_size - i))
        weight_errors = load_vector(norms, vocab_size + i, vocab_size - i)
        upper_bounds = compute_fma(weight_errors, splat_scalar(quantized_norm), upper_bounds)
        if reduce_max(upper_bounds) >= lower_bound:
            for token_id in range(i, min(i + LANES, vocab_size)):
                upper_bound = (
                    logits[token_id] + norms[token_id] * x_error + norms[vocab_size + token_id] * quantized_norm
                )
                if upper_bound >= lower_bound:
                    weight_row = offset_pointer(weight, token_id * hidden_size)
                    logits[token_id] = _compute_dot_product(x, weight_row, hidden_size)


@compile_helper
def _refine_rows(packed_args: tuple[int, ...], worker_index: WorkerIndex, worker_count: int) -> None:
    """Apply `_refine_row` to this worker's rows of logits."""
    x_address, logits_address, weight_address, norms_address, row_count, vocab_size, hidden_size = packed_args
    bfloat16_tag, float32_tag = np.uint16(0), np.float32(0)
    row_start, row_stop = get_worker_range(row_count, worker_index, worker_count)
    for row in range(row_start, row_stop):
        x = offset_pointer(make_pointer(x_address, bfloat16_tag), row * hidden_size)
        logits = offset_pointer(make_pointer(logits_address, float32_tag), row * vocab_size)
        weight = make_pointer(weight_address, bfloat16_tag)
        _refine_row(x, logits, weight, make_pointer(norms_address, float32_tag), vocab_size, hidden_size)


@compile_parallel_kernel
def _refine_logits_kernel(packed_args: tuple[int, ...], worker_count: int) -> None:
    for worker_index in prange(worker_count):
        _refine_rows(packed_args, np.int64(worker_index), worker_count)


@compile_parallel_kernel
def _weight_norms_kernel(packed_args: tuple[int, ...], worker_count: int) -> None:
    for worker_index in prange(worker_count):
        _compute_weight_norms(packed_args, np.int64(worker_index), worker_count)
