"""The mixture-of-experts (MoE) feed-forward layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longread_backends.models.weights import CheckpointWeights
from longread_kernels.operators import Operators


@dataclass(frozen=True)
class MoEConfig:
    """The dimensions of a decoder's MoE layers."""

    first_moe_layer_index: int  # Earlier layers are dense.
    routed_expert_count: int
    experts_per_token: int
    shared_expert_count: int
    intermediate_size: int  # Per expert.


class MoELayer:
    """A feed-forward block of routed and shared SwiGLU experts.

    The checkpoint stores the shared experts as one wide MLP. It is split along its intermediate dimension into experts
    of the routed size, which are stacked after the routed experts.
    """

    def __init__(
        self, config: MoEConfig, hidden_size: int, weights: CheckpointWeights, prefix: str, ops: Operators
    ) -> None:
        def load_expert_weights(projection: str, intermediate_axis: int) -> Tensor:
            """Return the weights of `projection` as [experts, out_features, in_features] on `ops.device`."""
            routed_shape = [hidden_size, hidden_size]
            routed_shape[intermediate_axis] = config.intermediate_size
            shared_shape = [hidden_size, hidden_size]
            shared_shape[intermediate_axis] = config.shared_expert_count * config.intermediate_size
            names = [f"{prefix}.experts.{i}.{projection}_proj.weight" for i in range(config.routed_expert_count)]
            routed_weights = weights.load_tensors(names, *routed_shape)
            shared_weight = weights.load_tensor(f"{prefix}.shared_experts.{projection}_proj.weight", *shared_shape)
            shared_weights = shared_weight.split(config.intermediate_size, intermediate_axis)
            return torch.stack([weight.to(ops.device) for weight in (*routed_weights, *shared_weights)])

        self._router = ops.high_precision.create_linear(
            weights.load_tensor(f"{prefix}.gate.weight", config.routed_expert_count, hidden_size)
        )
        gate_up_weight = torch.cat([load_expert_weights("gate", 0), load_expert_weights("up", 0)], 1)
        self._experts = ops.create_experts(gate_up_weight, load_expert_weights("down", 1), config.experts_per_token)

    def __call__(self, residual: Tensor, hidden_states: Tensor) -> None:
        """Add the experts' output for the normalized `hidden_states` to `residual` in place."""
        self._experts.add_to_residual(residual, hidden_states, self._router.forward_float32(hidden_states))
