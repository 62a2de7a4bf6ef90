"""The Llama decoder, with optional mixture-of-experts (MoE) layers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from longread_backends.models.layers import apply_self_attention, compute_inverse_frequencies
from longread_backends.models.moe import MoELayer
from longread_backends.models.network import Decoder, DecoderConfig, ForwardBatch, LayerKVCache
from longread_backends.models.weights import CheckpointWeights, NormParams
from longread_backends.protocol.errors import ModelError
from longread_kernels.operators import Activation, Operators


@dataclass(frozen=True)
class LlamaDecoderConfig(DecoderConfig):
    """A `DecoderConfig` with the base of the rotary position embedding (RoPE)."""

    rope_theta: float

    @classmethod
    def from_hf_config(cls, hf_config: Mapping[str, Any]) -> Self:
        """Parse a Hugging Face Llama config. Raise `ModelError` if it uses RoPE scaling."""
        # transformers 5 nests the RoPE keys, and transformers 4 keeps them at the top level.
        rope_config = hf_config.get("rope_parameters") or hf_config
        if hf_config.get("rope_scaling") or rope_config.get("rope_type", "default") != "default":
            raise ModelError('RoPE scaling is not supported: rope_scaling must be unset and rope_type "default".')
        return cls(
            layer_count=hf_config["num_hidden_layers"],
            hidden_size=hf_config["hidden_size"],
            intermediate_size=hf_config["intermediate_size"],
            head_count=hf_config["num_attention_heads"],
            kv_head_count=hf_config["num_key_value_heads"],
            head_dim=hf_config["head_dim"],
            vocab_size=hf_config["vocab_size"],
            norm_eps=hf_config["rms_norm_eps"],
            rope_theta=rope_config["rope_theta"],
        )


# Takes the residual stream and its normalized hidden states, and adds its output to the residual in place.
type FeedForward = Callable[[Tensor, Tensor], None]


class DenseFeedForward:
    """A SwiGLU `FeedForward` with fused gate and up projections."""

    def __init__(self, config: LlamaDecoderConfig, weights: CheckpointWeights, prefix: str, ops: Operators) -> None:
        gate_up_weights = [
            weights.load_tensor(f"{prefix}.{projection}_proj.weight", config.intermediate_size, config.hidden_size)
            for projection in ("gate", "up")
        ]
        self._gate_up_proj = ops.create_linear(torch.cat(gate_up_weights), activation=Activation.SWIGLU)
        self._down_proj = ops.create_linear(
            weights.load_tensor(f"{prefix}.down_proj.weight", config.hidden_size, config.intermediate_size)
        )

    def __call__(self, residual: Tensor, hidden_states: Tensor) -> None:
        self._down_proj.add_to_residual(residual, self._gate_up_proj(hidden_states))


class LlamaDecoderLayer:
    """A pre-norm layer: self-attention with RoPE, followed by a dense or MoE feed-forward block."""

    weight_suffix = ""  # Appended to the checkpoint's module names of the norms and the key and value projections.

    def __init__(
        self, config: LlamaDecoderConfig, weights: CheckpointWeights, prefix: str, ops: Operators, layer_index: int
    ) -> None:
        self._config = config
        self._ops = ops
        hidden_size = config.hidden_size
        q_size = config.head_count * config.head_dim
        q_weight = weights.load_tensor(f"{prefix}.self_attn.q_proj.weight", q_size, hidden_size)
        self._qkv_proj = ops.create_linear(
            torch.cat([q_weight, self._load_kv_weight(weights, prefix, self.weight_suffix)])
        )
        self._o_proj = ops.create_linear(weights.load_tensor(f"{prefix}.self_attn.o_proj.weight", hidden_size, q_size))
        self._norms = self._load_norms(weights, prefix, self.weight_suffix)
        self._mlp: FeedForward = (
            MoELayer(config.moe_config, hidden_size, weights, f"{prefix}.mlp", ops)
            if config.moe_config and layer_index >= config.moe_config.first_moe_layer_index
            else DenseFeedForward(config, weights, f"{prefix}.mlp", ops)
        )

    def __call__(
        self, hidden_states: Tensor, rope_cos_sin: tuple[Tensor, Tensor], batch: ForwardBatch, kv_cache: LayerKVCache
    ) -> None:
        """Update `hidden_states`, [tokens, hidden_size] in float32, in place, and store their KV in `kv_cache`."""
        ops = self._ops
        config = self._config
        qkv = self._project_qkv(self._apply_norm(hidden_states, 0, batch), batch)
        qkv = qkv.view(hidden_states.shape[0], -1, config.head_dim)
        ops.apply_rope(qkv.narrow(1, 0, config.head_count + config.kv_head_count), *rope_cos_sin)
        self._o_proj.add_to_residual(
            hidden_states, apply_self_attention(ops, batch.attention_metadata, qkv, config, kv_cache)
        )
        self._mlp(hidden_states, self._apply_norm(hidden_states, 1, batch))

    def _apply_norm(self, hidden_states: Tensor, norm_index: int, batch: ForwardBatch) -> Tensor:
        """Apply the input norm (`norm_index` 0) or the post-attention norm (1). Only subclasses use `batch`."""
        return self._ops.apply_norm(hidden_states, *self._norms[norm_index])

    def _project_qkv(self, normalized_states: Tensor, batch: ForwardBatch) -> Tensor:
        """Return each token's queries, keys and values, concatenated in one row. Only subclasses use `batch`."""
        return self._qkv_proj(normalized_states)

    def _load_kv_weight(self, weights: CheckpointWeights, prefix: str, weight_suffix: str) -> Tensor:
        """Return the key and value projection weights, concatenated to [2 * kv_head_count * head_dim, hidden_size]."""
        shape = self._config.kv_head_count * self._config.head_dim, self._config.hidden_size
        names = (f"{prefix}.self_attn.{projection}_proj{weight_suffix}.weight" for projection in "kv")
        return torch.cat([weights.load_tensor(name, *shape) for name in names])

    def _load_norms(self, weights: CheckpointWeights, prefix: str, weight_suffix: str) -> list[NormParams]:
        """Return the input norm and the post-attention norm, in that order."""
        return [
            weights.load_rms_norm(f"{prefix}.{name}{weight_suffix}", self._config.hidden_size, self._config.norm_eps)
            for name in ("input_layernorm", "post_attention_layernorm")
        ]


class LlamaDecoder(Decoder):
    """A stack of `layer_class` layers, loaded from the tensors under `prefix`, with a final norm and an LM head."""

    def __init__(
        self,
        config: LlamaDecoderConfig,
        weights: CheckpointWeights,
        prefix: str,
        ops: Operators,
        *,
        tie_word_embeddings: bool,
        layer_class: type[LlamaDecoderLayer] = LlamaDecoderLayer,
    ) -> None:
        self.config = config
        self._ops = ops
        table_shape = config.vocab_size, config.hidden_size
        self.embedding_table = weights.load_tensor(f"{prefix}.embed_tokens.weight", *table_shape).to(ops.device)
        self._lm_head = ops.create_lm_head(
            self.embedding_table if tie_word_embeddings else weights.load_tensor("lm_head.weight", *table_shape)
        )
        self._layers = [layer_class(config, weights, f"{prefix}.layers.{i}", ops, i) for i in range(config.layer_count)]
        self._final_norm = weights.load_rms_norm(f"{prefix}.norm", config.hidden_size, config.norm_eps)
        self._inverse_frequencies = compute_inverse_frequencies(
            config.head_dim // 2, config.rope_theta, config.head_dim // 2, ops.device
        )

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, kv_caches: Sequence[LayerKVCache]) -> None:
        angles = batch.attention_metadata.positions[:, None] * self._inverse_frequencies
        rope_cos_sin = angles.cos(), angles.sin()
        for layer, kv_cache in zip(self._layers, kv_caches, strict=True):
            layer(hidden_states, rope_cos_sin, batch, kv_cache)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._lm_head(self._ops.apply_norm(hidden_states, *self._final_norm))
