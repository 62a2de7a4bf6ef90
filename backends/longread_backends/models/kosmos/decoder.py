"""The text decoder of KOSMOS-2.5."""

from collections.abc import Sequence

import torch
from torch import Tensor

from longread_backends.models.layers import Mlp, apply_self_attention, compute_inverse_frequencies
from longread_backends.models.network import Decoder, DecoderConfig, ForwardBatch, LayerKVCache
from longread_backends.models.weights import CheckpointWeights
from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.operators import Activation, Operators

_POSITION_OFFSET = 2  # The position ID of a sequence's first token.
_SINUSOID_BASE = 10000


class _KosmosDecoderLayer:
    """A pre-norm layer whose MLP has an additional LayerNorm after the activation."""

    def __init__(self, config: DecoderConfig, weights: CheckpointWeights, prefix: str, ops: Operators) -> None:
        self._config = config
        self._ops = ops
        hidden_size = config.hidden_size
        intermediate_size = config.intermediate_size
        self._attention_norm = weights.load_layer_norm(f"{prefix}.self_attn_layer_norm", hidden_size, config.norm_eps)
        qkv_prefixes = (f"{prefix}.self_attn.{name}_proj" for name in "qkv")
        self._qkv_proj = ops.create_linear(*weights.load_fused_linear(qkv_prefixes, hidden_size, hidden_size))
        self._out_proj = ops.create_linear(
            *weights.load_linear(f"{prefix}.self_attn.out_proj", hidden_size, hidden_size)
        )
        self._mlp = Mlp(
            ops,
            weights.load_layer_norm(f"{prefix}.final_layer_norm", hidden_size, config.norm_eps),
            ops.create_linear(
                *weights.load_linear(f"{prefix}.ffn.fc1", intermediate_size, hidden_size), Activation.GELU
            ),
            ops.create_linear(*weights.load_linear(f"{prefix}.ffn.fc2", hidden_size, intermediate_size)),
            weights.load_layer_norm(f"{prefix}.ffn.ffn_layernorm", intermediate_size, config.norm_eps),
        )

    def __call__(self, hidden_states: Tensor, attention_metadata: AttentionMetadata, kv_cache: LayerKVCache) -> None:
        """Update `hidden_states`, [tokens, hidden_size] in float32, in place, and store their KV in `kv_cache`."""
        qkv = self._qkv_proj(self._ops.apply_norm(hidden_states, *self._attention_norm))
        qkv = qkv.view(hidden_states.shape[0], -1, self._config.head_dim)
        self._out_proj.add_to_residual(
            hidden_states, apply_self_attention(self._ops, attention_metadata, qkv, self._config, kv_cache)
        )
        self._mlp(hidden_states)


class KosmosDecoder(Decoder):
    """A decoder that scales its inputs by `embedding_scale`, then adds sinusoidal position and segment embeddings."""

    def __init__(
        self, config: DecoderConfig, embedding_scale: float, weights: CheckpointWeights, ops: Operators
    ) -> None:
        prefix = "text_model.model"
        hidden_size = config.hidden_size
        self.config = config
        self._embedding_scale = embedding_scale
        self._ops = ops
        embedding_table = weights.load_tensor(f"{prefix}.embed_tokens.weight", config.vocab_size, hidden_size)
        weights.discard_tensor("text_model.lm_head.weight")  # It is tied to the embedding table.
        self.embedding_table = embedding_table.to(ops.device, ops.dtype)
        self._lm_head = ops.create_lm_head(embedding_table)
        text_segment, image_segment = weights.load_float32_tensor(f"{prefix}.segment_emb.weight", 2, hidden_size)
        self._text_segment_embedding = text_segment
        self._image_segment_delta = image_segment - text_segment
        self._layers = [
            _KosmosDecoderLayer(config, weights, f"{prefix}.layers.{i}", ops) for i in range(config.layer_count)
        ]
        self._final_norm = weights.load_layer_norm(f"{prefix}.layer_norm", hidden_size, config.norm_eps)
        self._inverse_frequencies = compute_inverse_frequencies(
            hidden_size // 2, _SINUSOID_BASE, hidden_size // 2 - 1, ops.device
        )

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, kv_caches: Sequence[LayerKVCache]) -> None:
        angles = (batch.attention_metadata.positions[:, None] + _POSITION_OFFSET) * self._inverse_frequencies
        hidden_states.mul_(self._embedding_scale)
        hidden_states.add_(torch.cat([angles.sin(), angles.cos()], 1) + self._text_segment_embedding)
        if batch.image_token_indices is not None:
            hidden_states[batch.image_token_indices] += self._image_segment_delta
        for layer, kv_cache in zip(self._layers, kv_caches, strict=True):
            layer(hidden_states, batch.attention_metadata, kv_cache)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._lm_head(self._ops.apply_norm(hidden_states, *self._final_norm))
