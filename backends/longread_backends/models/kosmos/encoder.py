"""The vision encoder of KOSMOS-2.5, and the resampler that maps its patches to a fixed number of image tokens."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from longread_backends.models.kosmos.config import PATCH_SIZE, KosmosConfig
from longread_backends.models.kosmos.image_processor import KosmosImageProcessor
from longread_backends.models.vit import extract_patches
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.attention_metadata import AttentionMetadata, build_attention_metadata
from longread_kernels.operators import Activation, Operators
from longread_kernels.transfer import copy_to_device
from longread_kernels.window import NonCausalQueryRange


class _KosmosEncoderLayer:
    """A pre-norm ViT layer with RMSNorm, a gated GELU MLP and no biases."""

    def __init__(self, config: KosmosConfig, weights: CheckpointWeights, prefix: str, ops: Operators) -> None:
        vision_config = config.vision_config
        self._ops = ops
        self._head_count = vision_config["num_attention_heads"]
        hidden_size = vision_config["hidden_size"]
        intermediate_size = vision_config["intermediate_size"]
        attention_size = self._head_count * vision_config["head_dim"]
        norm_eps = vision_config["layer_norm_eps"]
        qkv_names = [f"{prefix}.attention.{name}.weight" for name in ("query", "key", "value")]
        self._attention_norm = weights.load_rms_norm(f"{prefix}.pre_attention_layer_norm", hidden_size, norm_eps)
        self._qkv_proj = ops.create_linear(torch.cat(weights.load_tensors(qkv_names, attention_size, hidden_size)))
        self._out_proj = ops.create_linear(
            weights.load_tensor(f"{prefix}.attention.output.weight", hidden_size, attention_size)
        )
        self._mlp_norm = weights.load_rms_norm(f"{prefix}.pre_mlp_layer_norm", hidden_size, norm_eps)
        self._gate_proj = ops.create_linear(
            weights.load_tensor(f"{prefix}.mlp.wi_0.weight", intermediate_size, hidden_size), None, Activation.GELU_TANH
        )
        self._up_proj = ops.create_linear(
            weights.load_tensor(f"{prefix}.mlp.wi_1.weight", intermediate_size, hidden_size)
        )
        self._down_proj = ops.create_linear(
            weights.load_tensor(f"{prefix}.mlp.wo.weight", hidden_size, intermediate_size)
        )

    def __call__(self, hidden_states: Tensor, attention_metadata: AttentionMetadata) -> None:
        """Update `hidden_states`, [patches, hidden_size] in float32, in place."""
        qkv = self._qkv_proj(self._ops.apply_norm(hidden_states, *self._attention_norm))
        qkv = qkv.unflatten(1, (3, self._head_count, -1))
        self._out_proj.add_to_residual(hidden_states, self._ops.compute_attention(attention_metadata, *qkv.unbind(1)))
        normalized_states = self._ops.apply_norm(hidden_states, *self._mlp_norm)
        activations = self._gate_proj(normalized_states).mul_(self._up_proj(normalized_states))
        self._down_proj.add_to_residual(hidden_states, activations)


class KosmosEncoder:
    """A variable-resolution ViT with learned row and column embeddings, followed by the resampler."""

    def __init__(self, config: KosmosConfig, weights: CheckpointWeights, ops: Operators) -> None:
        prefix = "vision_model"
        vision_config = config.vision_config
        hidden_size = vision_config["hidden_size"]
        max_patches = vision_config["max_num_patches"]
        self._ops = ops
        self._image_processor = KosmosImageProcessor(max_patches)
        self._patch_embedding = ops.high_precision.create_linear(
            *weights.load_linear(f"{prefix}.embeddings.patch_projection", hidden_size, 3 * PATCH_SIZE**2)
        )
        self._row_embeddings = weights.load_float32_tensor(
            f"{prefix}.embeddings.row_embedder.weight", max_patches, hidden_size
        )
        self._column_embeddings = weights.load_float32_tensor(
            f"{prefix}.embeddings.column_embedder.weight", max_patches, hidden_size
        )
        self._layers = [
            _KosmosEncoderLayer(config, weights, f"{prefix}.encoder.layer.{i}", ops)
            for i in range(vision_config["num_hidden_layers"])
        ]
        self._final_norm = weights.load_rms_norm(f"{prefix}.layernorm", hidden_size, vision_config["layer_norm_eps"])
        self._resampler = _KosmosResampler(config, weights, "image_to_text_projection", ops)

    def __call__(self, image: Pixels) -> Tensor:
        """Encode `image` to float32 [latent_query_count, decoder hidden_size].

        The reference pads the patches to `max_patches`. All padding rows are identical, so only one is computed.
        """
        ops = self._ops
        pixels = self._standardize_and_resize(image)
        row_count, column_count = (side // PATCH_SIZE for side in pixels.shape[1:3])
        # Position IDs start at 1, and ID 0 is for padding.
        position_grid = self._row_embeddings[1 : row_count + 1, None] + self._column_embeddings[1 : column_count + 1]
        x = torch.cat([position_grid.flatten(0, 1), self._row_embeddings[:1] + self._column_embeddings[:1]])
        self._patch_embedding.add_to_residual(
            x, functional.pad(extract_patches(pixels, PATCH_SIZE), (0, 0, 0, 1)).to(ops.dtype)
        )
        patch_indices = np.arange(row_count * column_count, dtype=np.int32)  # The padding row is not a key.
        attention_metadata = build_attention_metadata([NonCausalQueryRange(len(x), patch_indices)], ops.device)
        for layer in self._layers:
            layer(x, attention_metadata)
        features = functional.normalize(ops.apply_norm(x, *self._final_norm).float(), dim=1)
        return self._resampler(features.to(ops.dtype), self._image_processor.max_patches)

    def _standardize_and_resize(self, image: Pixels) -> Tensor:
        """Scale `image` to zero mean and unit variance, resize it to whole patches, and return [1, H, W, 3]."""
        pixels = copy_to_device(image.copy(), self._ops.device).float()
        std, mean = torch.std_mean(pixels, correction=0)
        pixels = ((pixels - mean) / std.clamp(min=1 / math.sqrt(image.size))).permute(2, 0, 1)[None]
        width, height = self._image_processor.get_resized_size(image.shape[1], image.shape[0])
        return functional.interpolate(pixels, (height, width), mode="bilinear", antialias=True).permute(0, 2, 3, 1)


class _KosmosResampler:
    """One attention layer in which learned latent queries attend to themselves and to the patch features."""

    def __init__(self, config: KosmosConfig, weights: CheckpointWeights, prefix: str, ops: Operators) -> None:
        hidden_size = config.text_config["embed_dim"]
        self._head_count = config.text_config["attention_heads"]
        self._ops = ops
        self._feature_proj = ops.create_linear(
            *weights.load_linear(f"{prefix}.dense", hidden_size, config.vision_config["hidden_size"])
        )
        latents = weights.load_tensor(f"{prefix}.latent_query", config.latent_query_count, hidden_size)
        self._latents = latents.to(ops.device, ops.dtype)
        q_proj = ops.create_linear(*weights.load_linear(f"{prefix}.x_attn.q_proj", hidden_size, hidden_size))
        self._queries = q_proj(self._latents)
        kv_prefixes = (f"{prefix}.x_attn.{name}_proj" for name in "kv")
        self._kv_proj = ops.create_linear(*weights.load_fused_linear(kv_prefixes, hidden_size, hidden_size))
        self._out_proj = ops.create_linear(*weights.load_linear(f"{prefix}.x_attn.out_proj", hidden_size, hidden_size))

    def __call__(self, features: Tensor, padded_patch_count: int) -> Tensor:
        """Resample `features`, [patches + 1, vision hidden_size], to float32 [latent_query_count, hidden_size].

        The last row of `features` is the padding row. The model was trained without a padding mask here, so that row's
        KV index is repeated until there are `padded_patch_count` feature keys.
        """
        latent_count = len(self._latents)
        kv = self._kv_proj(torch.cat([self._latents, self._feature_proj(features)]))
        kv = kv.unflatten(1, (2, self._head_count, -1))
        kv_indices = np.arange(latent_count + padded_patch_count, dtype=np.int32).clip(max=len(kv) - 1)
        attention_metadata = build_attention_metadata([NonCausalQueryRange(latent_count, kv_indices)], kv.device)
        queries = self._queries.unflatten(1, (self._head_count, -1))
        return self._out_proj.forward_float32(self._ops.compute_attention(attention_metadata, queries, *kv.unbind(1)))
