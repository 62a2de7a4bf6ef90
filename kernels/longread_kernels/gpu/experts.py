"""Mixture of experts as two grouped matmuls. Routing runs on the device, and only selected experts' weights are read.

A pair is a row and one of its experts. Its index is `row * experts_per_row + rank`, where the shared experts rank after
the top-k routed ones. The order of an expert's list of pairs varies between runs, but no sum depends on that order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from longread_kernels.gpu import tiling
from longread_kernels.gpu.matmul_tile import compute_matmul_tile, interleave_gate_up
from longread_kernels.operators import Activation

_COMBINE_BLOCK_SIZE = 256  # Columns per program of `_combine_experts_kernel`.


class GroupedExperts:
    """The Triton implementation of `Experts`. The weights must already be on the device, in the working dtype."""

    def __init__(self, gpu: tiling.GpuProperties, gate_up_weight: Tensor, down_weight: Tensor, top_k: int) -> None:
        self._gpu = gpu
        self._top_k = top_k
        self._gate_up_weight = interleave_gate_up(gate_up_weight, Activation.SWIGLU, 1)
        self._down_weight = down_weight.contiguous()

    def add_to_residual(self, residual: Tensor, x: Tensor, router_logits: Tensor) -> None:
        row_count, routed_expert_count = router_logits.shape
        expert_count, hidden_size, intermediate_size = self._down_weight.shape
        assert all(tensor.is_contiguous() for tensor in (residual, x, router_logits))
        experts_per_row = self._top_k + expert_count - routed_expert_count
        pair_count = row_count * experts_per_row
        block_experts = tiling.pad_to_block_size(expert_count)
        pair_counts = torch.zeros(block_experts, dtype=torch.int32, device=x.device)
        expert_pairs = pair_counts.new_empty(expert_count, row_count)
        routing_weights = router_logits.new_empty(pair_count)
        routing_tensors = router_logits, pair_counts, expert_pairs, routing_weights
        routing_sizes = routed_expert_count, expert_count, self._top_k, block_experts
        _route_tokens_kernel[(row_count,)](*routing_tensors, *routing_sizes, num_warps=1)

        tile = tiling.select_expert_tile(self._gpu, pair_count // expert_count, x.dtype)
        max_tile_count = min(expert_count, pair_count) + pair_count // tile.block_m
        intermediate = x.new_empty(pair_count, intermediate_size)
        expert_outputs = x.new_empty(pair_count, hidden_size)
        for inputs, weight, out, pairs_per_input_row, activation in (
            (x, self._gate_up_weight, intermediate, experts_per_row, Activation.SWIGLU),
            (intermediate, self._down_weight, expert_outputs, 1, Activation.NONE),
        ):
            _, out_features, in_features = weight.shape
            args = inputs, weight, out, pair_counts, expert_pairs, row_count, in_features, out_features
            constants = pairs_per_input_row, int(activation), block_experts, tile.block_m, tile.block_n, tile.block_k
            grid = 1, tiling.count_blocks(out_features, tile.block_n), max_tile_count
            _grouped_matmul_kernel[grid](*args, *constants, num_warps=tile.num_warps, num_stages=tile.num_stages)
        _combine_experts_kernel[row_count, tiling.count_blocks(hidden_size, _COMBINE_BLOCK_SIZE)](
            expert_outputs, routing_weights, residual, hidden_size, experts_per_row, _COMBINE_BLOCK_SIZE, num_warps=1
        )


@triton.jit
def _route_tokens_kernel(
    router_logits: tl.tensor,
    pair_counts: tl.tensor,
    expert_pairs: tl.tensor,
    routing_weights: tl.tensor,
    routed_expert_count: tl.constexpr,
    expert_count: tl.constexpr,
    top_k: tl.constexpr,
    block_experts: tl.constexpr,
) -> None:
    """Select one row's experts, append its pairs to their lists, and store each pair's routing weight.

    The lists are `expert_pairs`, [expert_count, row_count]. `pair_counts` has their lengths, and must start as zeros.
    """
    row = tl.program_id(0)
    expert_ids = tl.arange(0, block_experts)
    logit_pointers = router_logits + row * routed_expert_count + expert_ids
    logits = tl.load(logit_pointers, expert_ids < routed_expert_count, -float("inf"))
    numerators = tl.exp(logits - tl.max(logits))
    probabilities = numerators / tl.sum(numerators)
    # A NaN becomes 0, so that a row of NaN still selects valid experts. An expert that cannot be selected gets -1.
    candidates = tl.where(expert_ids < routed_expert_count, tl.where(probabilities >= 0, probabilities, 0.0), -1.0)
    is_shared = (expert_ids >= routed_expert_count) & (expert_ids < expert_count)
    ranks = tl.where(is_shared, top_k + expert_ids - routed_expert_count, -1)
    for rank in tl.static_range(top_k):
        is_argmax = expert_ids == tl.argmax(candidates, 0)
        ranks = tl.where(is_argmax, rank, ranks)
        candidates = tl.where(is_argmax, -1.0, candidates)
    is_selected = ranks >= 0
    pairs = row * (top_k + expert_count - routed_expert_count) + ranks
    list_indices = tl.atomic_add(pair_counts + expert_ids, 1, is_selected, sem="relaxed")
    tl.store(expert_pairs + expert_ids * tl.num_programs(0) + list_indices, pairs, is_selected)
    tl.store(routing_weights + pairs, tl.where(expert_ids < routed_expert_count, probabilities, 1.0), is_selected)


@triton.jit(do_not_specialize=["expert_pairs_stride"])
def _grouped_matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    pair_counts: tl.tensor,
    expert_pairs: tl.tensor,
    expert_pairs_stride: tl.tensor,
    in_features: tl.tensor,
    out_features: tl.tensor,
    pairs_per_input_row: tl.constexpr,
    activation: tl.constexpr,
    block_experts: tl.constexpr,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
) -> None:
    """Multiply up to `block_m` pairs of one expert by `block_n` rows of that expert's weight.

    Pair `p` reads row `p // pairs_per_input_row` of `x` and writes row `p` of `out`. `program_id(2)` indexes the row
    tiles of all experts in order, and a program beyond the last tile does nothing.
    """
    tile_index = tl.program_id(2)
    tile_counts = (tl.load(pair_counts + tl.arange(0, block_experts)) + block_m - 1) // block_m
    is_earlier_expert = tl.cumsum(tile_counts, 0) <= tile_index
    expert = tl.sum(is_earlier_expert.to(tl.int32))
    if expert < block_experts:
        expert_tile_index = tile_index - tl.sum(tl.where(is_earlier_expert, tile_counts, 0))
        list_indices = expert_tile_index * block_m + tl.arange(0, block_m)
        pair_count = tl.load(pair_counts + expert)
        pair_list = expert_pairs + expert * expert_pairs_stride
        pairs = tl.load(pair_list + tl.minimum(list_indices, pair_count - 1)).to(tl.int64)
        expert_weight = weight + expert.to(tl.int64) * out_features * in_features
        x_row_pointers = x + pairs // pairs_per_input_row * in_features
        y, columns, out_width = compute_matmul_tile(
            x_row_pointers, expert_weight, None, in_features, out_features, activation, block_n, block_k
        )
        out_pointers = out + pairs[:, None] * out_width + columns
        tl.store(out_pointers, y, (list_indices[:, None] < pair_count) & (columns < out_width))


@triton.jit
def _combine_experts_kernel(
    expert_outputs: tl.tensor,
    routing_weights: tl.tensor,
    residual: tl.tensor,
    hidden_size: tl.tensor,
    experts_per_row: tl.constexpr,
    block_n: tl.constexpr,
) -> None:
    """Add one row's weighted `expert_outputs` to `block_n` columns of `residual`, in order of rank."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block_n + tl.arange(0, block_n)
    mask = columns < hidden_size
    accumulator = tl.load(residual + row * hidden_size + columns, mask)
    for rank in tl.static_range(experts_per_row):
        pair = row * experts_per_row + rank
        routing_weight = tl.load(routing_weights + pair)
        accumulator += routing_weight * tl.load(expert_outputs + pair * hidden_size + columns, mask).to(tl.float32)
    tl.store(residual + row * hidden_size + columns, accumulator, mask)
