"""DAN's post-norm decoder, with sliding window self-attention and separate cross-attention to the image features.

A prompt is the image features followed by the start token. The KV cache slots of the image features hold the
cross-attention keys and values, so the image is projected only once. The start token counts as a text token, and leaves
the sliding window like a generated one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from longread_backends.models.layers import apply_self_attention, compute_inverse_frequencies
from longread_backends.models.network import Decoder, DecoderConfig, ForwardBatch, LayerKVCache
from longread_backends.models.weights import CheckpointWeights
from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.operators import Operators
from longread_kernels.window import CausalQueryRange, NonCausalQueryRange, Window

_SINUSOID_BASE = 10000


def compute_sinusoidal_embeddings(positions: Tensor, frequency_count: int, hidden_size: int) -> Tensor:
    """Return [positions, 2 * frequency_count] with sines and cosines interleaved.

    Frequency k is `10000 ** (-2 * k / hidden_size)`.
    """
    frequencies = compute_inverse_frequencies(frequency_count, _SINUSOID_BASE, hidden_size // 2, positions.device)
    angles = positions[:, None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


class _DanDecoderLayer:
    """Self-attention, cross-attention and a ReLU MLP, each followed by a residual addition and LayerNorm."""

    def __init__(self, config: DecoderConfig, weights: CheckpointWeights, prefix: str, ops: Operators) -> None:
        self._config = config
        self._ops = ops
        hidden_size = config.hidden_size
        intermediate_size = config.intermediate_size
        attention_shape = hidden_size, hidden_size
        self._qkv_proj = ops.create_linear(
            *weights.load_fused_linear((f"{prefix}.self_att.in_proj_{name}" for name in "qkv"), *attention_shape)
        )
        self._out_proj = ops.create_linear(*weights.load_linear(f"{prefix}.self_att.out_proj", *attention_shape))
        self._cross_q_proj = ops.create_linear(*weights.load_linear(f"{prefix}.att.in_proj_q", *attention_shape))
        self._cross_kv_proj = ops.create_linear(
            *weights.load_fused_linear((f"{prefix}.att.in_proj_{name}" for name in "kv"), *attention_shape)
        )
        self._cross_out_proj = ops.create_linear(*weights.load_linear(f"{prefix}.att.out_proj", *attention_shape))
        self._up_proj = ops.create_linear(*weights.load_linear(f"{prefix}.linear1", intermediate_size, hidden_size))
        self._down_proj = ops.create_linear(*weights.load_linear(f"{prefix}.linear2", hidden_size, intermediate_size))
        self._norms = [weights.load_layer_norm(f"{prefix}.norm{i}", hidden_size, config.norm_eps) for i in (1, 2, 3)]

    def store_cross_attention_kv(
        self, features: Tensor, attention_metadata: AttentionMetadata, kv_cache: LayerKVCache
    ) -> None:
        """Project `features`, [tokens, hidden_size], to cross-attention keys and values, and store them."""
        kv = self._cross_kv_proj(features).view(len(features), 2, self._config.head_count, -1)
        for new_kv, cache in zip(kv.unbind(1), kv_cache, strict=True):
            self._ops.store_kv_cache(attention_metadata, new_kv, cache)

    def __call__(
        self, x: Tensor, self_metadata: AttentionMetadata, cross_metadata: AttentionMetadata, kv_cache: LayerKVCache
    ) -> Tensor:
        """Return the layer's output for the text tokens `x`. Both are [tokens, hidden_size] in `ops.dtype`."""
        ops = self._ops
        heads_shape = (len(x), -1, self._config.head_dim)
        output = apply_self_attention(ops, self_metadata, self._qkv_proj(x).view(heads_shape), self._config, kv_cache)
        x = ops.apply_norm(self._out_proj.forward_float32(output).add_(x), *self._norms[0])
        output = ops.compute_attention(cross_metadata, self._cross_q_proj(x).view(heads_shape), *kv_cache)
        x = ops.apply_norm(self._cross_out_proj.forward_float32(output).add_(x), *self._norms[1])
        return ops.apply_norm(self._down_proj.forward_float32(self._up_proj(x).relu_()).add_(x), *self._norms[2])


class DanDecoder(Decoder):
    """DAN's decoder. It rebuilds its attention metadata on the host in each step, so it cannot use CUDA graphs."""

    supports_cuda_graphs = False

    def __init__(self, config: DecoderConfig, weights: CheckpointWeights, ops: Operators) -> None:
        self.config = config
        self._ops = ops.high_precision
        self.embedding_table = weights.load_float32_tensor("decoder.emb.weight", config.vocab_size, config.hidden_size)
        prefixes = (f"decoder.att_decoder.decoder_layers.{i}" for i in range(config.layer_count))
        self._layers = [_DanDecoderLayer(config, weights, prefix, self._ops) for prefix in prefixes]
        logit_count = config.vocab_size - 2  # `<start>` and `<pad>` are never generated.
        weight = weights.load_tensor("decoder.end_conv.weight", logit_count, config.hidden_size, 1)[:, :, 0]
        self._lm_head = self._ops.create_linear(weight, weights.load_tensor("decoder.end_conv.bias", logit_count))

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, kv_caches: Sequence[LayerKVCache]) -> None:
        """Store the cross-attention KV of the image rows of `hidden_states`, and run the layers on its text rows."""
        if any(query_range.start < query_range.window.prefix_len - 1 for query_range in batch.query_ranges):
            features = hidden_states.to(self._ops.dtype)  # Self-attention overwrites the text rows' slots below.
            for layer, kv_cache in zip(self._layers, kv_caches, strict=True):
                layer.store_cross_attention_kv(features, batch.attention_metadata, kv_cache)
        text_rows, self_ranges, cross_ranges = _build_text_query_ranges(batch.query_ranges)
        if not text_rows:
            return
        self_metadata = batch.rebuild_attention_metadata(self_ranges)
        cross_metadata = batch.rebuild_attention_metadata(cross_ranges)
        hidden_size = self.config.hidden_size
        position_embeddings = compute_sinusoidal_embeddings(self_metadata.positions, hidden_size // 2, hidden_size)
        x = (hidden_states[text_rows] + position_embeddings).to(self._ops.dtype)
        for layer, kv_cache in zip(self._layers, kv_caches, strict=True):
            x = layer(x, self_metadata, cross_metadata, kv_cache)
        hidden_states[text_rows] = x.float()

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self._lm_head.forward_float32(hidden_states.relu().to(self._ops.dtype))


def _build_text_query_ranges(
    query_ranges: Sequence[CausalQueryRange],
) -> tuple[list[int], list[CausalQueryRange], list[NonCausalQueryRange]]:
    """Return the batch row indices, self-attention ranges and cross-attention ranges of the text in `query_ranges`.

    The self-attention ranges have no prefix, and the start token is their position 0. The cross-attention ranges attend
    to the slots of their sequence's image features.
    """
    row_indices: list[int] = []
    self_ranges = []
    cross_ranges = []
    row_stop = 0
    for query_range in query_ranges:
        row_stop += query_range.stop - query_range.start
        feature_count = query_range.window.prefix_len - 1
        start = max(0, query_range.start - feature_count)
        stop = query_range.stop - feature_count
        if stop > 0:
            window = Window(0, query_range.window.size)
            text_slots = query_range.slots[window.get_window_start(start) - stop :]
            row_indices += range(row_stop - stop + start, row_stop)
            self_ranges.append(CausalQueryRange(window, start, stop, text_slots))
            cross_ranges.append(NonCausalQueryRange(stop - start, query_range.slots[:feature_count]))
    return row_indices, self_ranges, cross_ranges
