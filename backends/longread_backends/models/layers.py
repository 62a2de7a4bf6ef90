"""Transformer building blocks that several model families share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longread_backends.models.network import DecoderConfig, LayerKVCache
from longread_backends.models.weights import NormParams
from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.operators import Linear, Operators


@dataclass(frozen=True)
class Mlp:
    """A pre-norm feed-forward block with a residual connection."""

    ops: Operators
    norm: NormParams
    up_proj: Linear  # Includes the activation.
    down_proj: Linear
    intermediate_norm: NormParams | None = None  # Applied between the two projections.

    def __call__(self, hidden_states: Tensor) -> None:
        """Add the block's output in place to `hidden_states`, [tokens, hidden_size] in float32."""
        normalized_states = self.ops.apply_norm(hidden_states, *self.norm)
        if self.intermediate_norm:
            activations = self.ops.apply_norm(self.up_proj.forward_float32(normalized_states), *self.intermediate_norm)
        else:
            activations = self.up_proj(normalized_states)
        self.down_proj.add_to_residual(hidden_states, activations)


def apply_self_attention(
    ops: Operators, attention_metadata: AttentionMetadata, qkv: Tensor, config: DecoderConfig, kv_cache: LayerKVCache
) -> Tensor:
    """Store the keys and values of `qkv` in `kv_cache`, and return the attention output of its queries.

    `qkv` is [tokens, head_count + 2 * kv_head_count, head_dim], with the query, key and value heads in that order.
    The output is [tokens, head_count * head_dim].
    """
    queries, keys, values = qkv.split_with_sizes((config.head_count, config.kv_head_count, config.kv_head_count), 1)
    ops.store_kv_cache(attention_metadata, keys, kv_cache[0])
    ops.store_kv_cache(attention_metadata, values, kv_cache[1])
    return ops.compute_attention(attention_metadata, queries, *kv_cache)


def compute_inverse_frequencies(
    frequency_count: int, base: float, exponent_divisor: float, device: torch.device
) -> Tensor:
    """Return the float32 position-encoding frequencies `base ** (-k / exponent_divisor)` for k < `frequency_count`."""
    return (1.0 / base ** (torch.arange(frequency_count, dtype=torch.float32) / exponent_divisor)).to(device)
