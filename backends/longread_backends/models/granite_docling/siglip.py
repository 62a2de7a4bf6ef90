"""The vision encoder of granite-docling."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from longread_backends.models.vit import VitConfig, VitLayer, extract_patches, load_patch_embedding, normalize_images
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.attention_metadata import build_attention_metadata
from longread_kernels.operators import Activation, Operators
from longread_kernels.window import build_image_query_ranges


def _load_layer(vision_config: Mapping[str, Any], weights: CheckpointWeights, prefix: str, ops: Operators) -> VitLayer:
    hidden_size = vision_config["hidden_size"]
    layer_config = VitConfig(
        hidden_size,
        vision_config["intermediate_size"],
        vision_config["num_attention_heads"],
        vision_config["layer_norm_eps"],
    )
    qkv = weights.load_fused_linear((f"{prefix}.self_attn.{name}_proj" for name in "qkv"), hidden_size, hidden_size)
    return VitLayer(layer_config, weights, prefix, ops, qkv, Activation.GELU_TANH)


class SiglipTileEncoder:
    """SigLIP over square tiles, and the connector that projects `scale_factor`**2 patches to one image token."""

    def __init__(self, config: Mapping[str, Any], weights: CheckpointWeights, ops: Operators) -> None:
        prefix = "model.vision_model"
        vision_config = config["vision_config"]
        hidden_size = vision_config["hidden_size"]
        self._ops = ops
        self._patch_size = vision_config["patch_size"]
        self._scale_factor = config["scale_factor"]
        self._grid_size = vision_config["image_size"] // self._patch_size
        self.tokens_per_tile: int = (self._grid_size // self._scale_factor) ** 2
        self._patch_embedding = load_patch_embedding(
            weights, f"{prefix}.embeddings.patch_embedding", hidden_size, self._patch_size, ops
        )
        self._position_embeddings = weights.load_float32_tensor(
            f"{prefix}.embeddings.position_embedding.weight", self._grid_size**2, hidden_size
        )
        self._layers = [
            _load_layer(vision_config, weights, f"{prefix}.encoder.layers.{i}", ops)
            for i in range(vision_config["num_hidden_layers"])
        ]
        self._post_norm = weights.load_layer_norm(
            f"{prefix}.post_layernorm", hidden_size, vision_config["layer_norm_eps"]
        )
        projector_shape = config["text_config"]["hidden_size"], hidden_size * self._scale_factor**2
        self._projector = ops.high_precision.create_linear(
            weights.load_tensor("model.connector.modality_projection.proj.weight", *projector_shape)
        )

    def __call__(self, tiles: Sequence[Pixels]) -> Tensor:
        """Encode `tiles` independently, and return float32 [tiles, tokens_per_tile, decoder hidden_size]."""
        ops = self._ops
        tile_count = len(tiles)
        grid_size = self._grid_size
        x = self._position_embeddings.repeat(tile_count, 1)
        self._patch_embedding.add_to_residual(x, extract_patches(normalize_images(tiles, ops), self._patch_size))
        attention_metadata = build_attention_metadata(build_image_query_ranges(tile_count, grid_size**2), ops.device)
        for layer in self._layers:
            layer(x, attention_metadata)
        features = ops.apply_norm(x, *self._post_norm).view(tile_count, grid_size, grid_size, -1)
        embeddings = self._projector.forward_float32(extract_patches(features, self._scale_factor))
        return embeddings.view(tile_count, self.tokens_per_tile, -1)
