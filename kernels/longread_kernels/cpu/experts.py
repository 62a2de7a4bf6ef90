"""Mixture of experts as two grouped matmuls, which read only the weights of experts that have routed rows."""

from torch import Tensor

from longread_kernels.cpu.linear import LinearFormat, PackedLinear
from longread_kernels.operators import Activation
from longread_kernels.reference import route_tokens


class PackedExperts:
    """The CPU implementation of `Experts`, with one `PackedLinear` group per expert."""

    def __init__(
        self, gate_up_weight: Tensor, down_weight: Tensor, top_k: int, linear_format: LinearFormat, worker_count: int
    ) -> None:
        self._expert_count = len(down_weight)
        self._top_k = top_k
        self._gate_up = PackedLinear(gate_up_weight, None, Activation.SWIGLU, linear_format, worker_count)
        self._down = PackedLinear(down_weight, None, Activation.NONE, linear_format, worker_count)

    def add_to_residual(self, residual: Tensor, x: Tensor, router_logits: Tensor) -> None:
        row_indices, routing_weights, expert_row_counts = route_tokens(router_logits, self._top_k, self._expert_count)
        intermediate = self._gate_up(x.index_select(0, row_indices), expert_row_counts)
        expert_outputs = self._down.forward_float32(intermediate, expert_row_counts)
        residual.index_add_(0, row_indices, expert_outputs.mul_(routing_weights))
