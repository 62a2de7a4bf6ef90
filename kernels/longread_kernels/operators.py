"""The operator interface that all models are written against.

Matmuls take their inputs in the working dtype, `Operators.dtype`. The residual stream, norm weights, RoPE tables and
logits are float32.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor

from longread_kernels.attention_metadata import AttentionMetadata

type LMHead = Callable[[Tensor], Tensor]  # Maps [row_count, hidden_size] to float32 logits, [row_count, vocab_size].


class Activation(IntEnum):
    """The activation function that a `Linear` applies after its bias."""

    NONE = 0
    GELU = 1
    GELU_TANH = 2
    QUICK_GELU = 3  # x * sigmoid(1.702 * x)
    SWIGLU = 4  # The weight has the gate rows, then the up projection rows. The output has half as many features.


class Linear(Protocol):
    """A linear layer with a fused activation, whose weight is stored in the fastest layout for its device.

    In every method, `x` is contiguous, [row_count, in_features], in the working dtype.
    """

    def __call__(self, x: Tensor) -> Tensor:
        """Return `activation(x @ weight.T + bias)` in the working dtype."""

    def forward_float32(self, x: Tensor) -> Tensor:
        """Return `activation(x @ weight.T + bias)` in float32."""

    def add_to_residual(self, residual: Tensor, x: Tensor) -> None:
        """Add `activation(x @ weight.T + bias)` in place to the contiguous float32 `residual`."""


class Experts(Protocol):
    """A mixture of SwiGLU experts with top-k routing."""

    def add_to_residual(self, residual: Tensor, x: Tensor, router_logits: Tensor) -> None:
        """Add the weighted sum of the experts' outputs for `x`, [row_count, hidden_size], in place to `residual`.

        `router_logits` is float32, [row_count, routed_expert_count]. A row's top-k experts are weighted by their
        softmax probabilities, without renormalization. Experts after the routed ones are shared: every row uses them
        with a weight of 1.
        """


class Operators(Protocol):
    """The operators of one device and working dtype.

    Queries, keys and values are [token_count, head_count, head_dim], and a KV cache is [slot_count, kv_head_count,
    head_dim]. They may have any strides, but the last dimension must be contiguous.
    """

    name: str
    device: torch.device
    dtype: torch.dtype
    # If True, no operator synchronizes with the device, and rows beyond the metadata's queries are harmless padding.
    supports_cuda_graph: bool

    @property
    def high_precision(self) -> "Operators":
        """The same operators without int8 matmuls, for small layers that are sensitive to quantization error."""

    def create_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> Linear:
        """Return a layer on this device for `weight`, [out_features, in_features]."""

    def create_lm_head(self, weight: Tensor) -> LMHead:
        """Return an LM head for `weight`, [vocab_size, hidden_size]. A row's maximum logit has `high_precision`."""

    def create_experts(self, gate_up_weight: Tensor, down_weight: Tensor, top_k: int) -> Experts:
        """Return a mixture of experts that routes each row to `top_k` of them.

        `gate_up_weight` is [expert_count, 2 * intermediate_size, hidden_size], and `down_weight` is [expert_count,
        hidden_size, intermediate_size].
        """

    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        """Return the layer norm of the float32 rows `x`, or their RMS norm if `bias` is None, in the working dtype."""

    def apply_rope(self, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Apply RoPE in place to `heads`, pairing element `i` of each head with element `i + head_dim / 2`.

        `cos` and `sin` are [token_count, head_dim / 2].
        """

    def store_kv_cache(self, metadata: AttentionMetadata, new_kv: Tensor, cache: Tensor) -> None:
        """Write `new_kv`, the batch's keys or its values, to `cache` at the slots `metadata.slot_mapping`."""

    def compute_attention(self, metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return the attention of `queries` over the KV cache `keys` and `values`, as `metadata` specifies.

        Scores are divided by sqrt(head_dim). Consecutive query heads share a KV head. The result is [token_count,
        head_count * head_dim].
        """

    def compute_grid_attention(self, qkv: Tensor, rel_pos_embeddings: Tensor) -> Tensor:
        """Return non-causal attention within square grids of tokens, with SAM's decomposed relative position bias.

        `qkv` is [grid_count, grid_size**2, 3, head_count, head_dim]. `rel_pos_embeddings` is [2, 2 * grid_size - 1,
        head_dim]. The bias of a score is the query's dot product with the embeddings of its vertical and horizontal
        offsets from the key. The result is [grid_count, grid_size**2, head_count * head_dim].
        """

    def sample_greedy(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the int64 index of each row's first maximum, and its log-probability, which is NaN if any logit is."""
