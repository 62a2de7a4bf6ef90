"""The CLIP stage of DeepEncoder."""

import torch
from torch import Tensor

from longread_backends.models.unlimited_ocr.config import VisionConfig
from longread_backends.models.unlimited_ocr.image_processor import BASE_SIZE, PIXELS_PER_TOKEN, TILE_SIZE
from longread_backends.models.unlimited_ocr.sam import interpolate_position_embeddings
from longread_backends.models.vit import VitConfig, VitLayer
from longread_backends.models.weights import CheckpointWeights
from longread_kernels.attention_metadata import build_attention_metadata
from longread_kernels.operators import Activation, Operators
from longread_kernels.window import build_image_query_ranges

_NORM_EPS = 1e-5
_GRID_SIZES = (BASE_SIZE // PIXELS_PER_TOKEN, TILE_SIZE // PIXELS_PER_TOKEN)  # Tokens per side.


class ClipEncoder:
    """CLIP's ViT, which takes SAM's compressed feature maps instead of patch embeddings."""

    def __init__(self, vision_config: VisionConfig, weights: CheckpointWeights, prefix: str, ops: Operators) -> None:
        tower = vision_config.clip
        hidden_size = tower.hidden_size
        trained_grid_size = vision_config.clip_patches_per_side
        self._ops = ops
        weights.discard_tensor(f"{prefix}.embeddings.patch_embedding.weight")
        position_table = weights.load_float32_tensor(
            f"{prefix}.embeddings.position_embedding.weight", 1 + trained_grid_size**2, hidden_size
        )
        self._class_embedding = (
            weights.load_float32_tensor(f"{prefix}.embeddings.class_embedding", hidden_size) + position_table[0]
        )
        position_grid = position_table[1:].view(trained_grid_size, trained_grid_size, hidden_size)
        self._position_embeddings = {size: interpolate_position_embeddings(position_grid, size) for size in _GRID_SIZES}
        self._pre_norm = weights.load_layer_norm(f"{prefix}.pre_layrnorm", hidden_size, _NORM_EPS)
        layer_config = VitConfig(hidden_size, tower.intermediate_size, tower.head_count, _NORM_EPS)
        self._layers = []
        for layer_index in range(tower.layer_count):
            layer_prefix = f"{prefix}.transformer.layers.{layer_index}"
            qkv = weights.load_linear(f"{layer_prefix}.self_attn.qkv_proj", 3 * hidden_size, hidden_size)
            self._layers.append(VitLayer(layer_config, weights, layer_prefix, ops, qkv, Activation.QUICK_GELU))

    def __call__(self, feature_maps: Tensor) -> Tensor:
        """Encode `feature_maps`, [images, rows, columns, hidden_size] in float32, to the same shape and dtype."""
        image_count, grid_size, _, _ = feature_maps.shape
        class_embeddings = self._class_embedding.expand(image_count, 1, -1)
        embeddings = torch.cat([class_embeddings, feature_maps.flatten(1, 2) + self._position_embeddings[grid_size]], 1)
        hidden_states = self._ops.apply_norm(embeddings.flatten(0, 1), *self._pre_norm).float()
        query_ranges = build_image_query_ranges(image_count, embeddings.shape[1])
        attention_metadata = build_attention_metadata(query_ranges, self._ops.device)
        for layer in self._layers:
            layer(hidden_states, attention_metadata)
        return hidden_states.view(embeddings.shape)[:, 1:].reshape(feature_maps.shape)
