"""The SAM image encoder, followed by the convolutions that compress each 4 by 4 group of its tokens into one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from longread_backends.models.layers import Mlp
from longread_backends.models.unlimited_ocr.config import VisionConfig, VisionTowerConfig
from longread_backends.models.unlimited_ocr.image_processor import BASE_SIZE, TILE_SIZE
from longread_backends.models.vit import extract_patches, load_patch_embedding, normalize_images
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.operators import Activation, Operators

_PATCH_SIZE = 16  # Pixels per side.
_WINDOW_SIZE = 14  # Patches per side of an attention window.
_NORM_EPS = 1e-6
_GRID_SIZES = (BASE_SIZE // _PATCH_SIZE, TILE_SIZE // _PATCH_SIZE)  # Patches per side; the first is the trained size.


def interpolate_position_embeddings(position_embeddings: Tensor, grid_size: int) -> Tensor:
    """Resize `position_embeddings`, [side, side, channels], bicubically, and return [grid_size**2, channels]."""
    resized = functional.interpolate(
        position_embeddings.permute(2, 0, 1)[None], (grid_size, grid_size), mode="bicubic", antialias=True
    )
    return resized[0].flatten(1).T.contiguous()


class SamLayer:
    """A pre-norm ViT layer with relative position embeddings, and either window or global attention."""

    def __init__(
        self,
        config: VisionTowerConfig,
        weights: CheckpointWeights,
        prefix: str,
        ops: Operators,
        *,
        use_window_attention: bool,
    ) -> None:
        self._ops = ops
        self._head_count = config.head_count
        self._use_window_attention = use_window_attention
        hidden_size = config.hidden_size
        self._attention_norm = weights.load_layer_norm(f"{prefix}.norm1", hidden_size, _NORM_EPS)
        self._qkv_proj = ops.create_linear(*weights.load_linear(f"{prefix}.attn.qkv", 3 * hidden_size, hidden_size))
        self._out_proj = ops.create_linear(*weights.load_linear(f"{prefix}.attn.proj", hidden_size, hidden_size))
        self._mlp = Mlp(
            ops,
            weights.load_layer_norm(f"{prefix}.norm2", hidden_size, _NORM_EPS),
            ops.create_linear(
                *weights.load_linear(f"{prefix}.mlp.lin1", config.intermediate_size, hidden_size), Activation.GELU
            ),
            ops.create_linear(*weights.load_linear(f"{prefix}.mlp.lin2", hidden_size, config.intermediate_size)),
        )
        grid_sizes = (_WINDOW_SIZE,) if use_window_attention else _GRID_SIZES
        shape = 2 * grid_sizes[0] - 1, hidden_size // config.head_count
        rel_pos = torch.stack([weights.load_float32_tensor(f"{prefix}.attn.rel_pos_{axis}", *shape) for axis in "hw"])
        self._rel_pos_by_grid_size = {
            size: functional.interpolate(rel_pos.mT, 2 * size - 1, mode="linear").mT.to(ops.dtype).contiguous()
            for size in grid_sizes
        }

    def __call__(self, hidden_states: Tensor, grid_size: int) -> None:
        """Update `hidden_states`, [images * grid_size**2, hidden_size] in float32, in place."""
        normalized_states = self._ops.apply_norm(hidden_states, *self._attention_norm)
        apply_attention = self._apply_window_attention if self._use_window_attention else self._apply_grid_attention
        self._out_proj.add_to_residual(hidden_states, apply_attention(normalized_states, grid_size))
        self._mlp(hidden_states)

    def _apply_grid_attention(self, x: Tensor, grid_size: int) -> Tensor:
        """Return full self-attention within each grid of `x`, [grids * grid_size**2, hidden_size], in that shape."""
        qkv = self._qkv_proj(x).view(-1, grid_size * grid_size, 3, self._head_count, x.shape[1] // self._head_count)
        return self._ops.compute_grid_attention(qkv, self._rel_pos_by_grid_size[grid_size]).reshape(x.shape)

    def _apply_window_attention(self, x: Tensor, grid_size: int) -> Tensor:
        """Return self-attention within non-overlapping windows of `x`, [images * grid_size**2, hidden_size].

        The right and bottom edges are zero-padded to whole windows. The padding is not masked.
        """
        hidden_size = x.shape[1]
        padding = -grid_size % _WINDOW_SIZE
        windows_per_side = (grid_size + padding) // _WINDOW_SIZE
        padded = functional.pad(x.view(-1, grid_size, grid_size, hidden_size), (0, 0, 0, padding, 0, padding))
        output = self._apply_grid_attention(extract_patches(padded, _WINDOW_SIZE).view(-1, hidden_size), _WINDOW_SIZE)
        output = output.view(-1, windows_per_side, _WINDOW_SIZE, _WINDOW_SIZE * hidden_size).transpose(1, 2)
        return output.reshape(padded.shape)[:, :grid_size, :grid_size].reshape(x.shape)


class Conv3x3:
    """A 3 by 3 convolution with padding 1 and no bias, computed as a matrix product (im2col)."""

    def __init__(self, weight: Tensor, stride: int, ops: Operators) -> None:
        self._linear = ops.create_linear(weight.permute(0, 2, 3, 1).flatten(1))
        self._stride = stride
        self._dtype = ops.dtype

    def __call__(self, feature_maps: Tensor) -> Tensor:
        """Convolve `feature_maps`, [images, height, width, channels], and return float32 in the same layout."""
        padded = functional.pad(feature_maps.to(self._dtype), (0, 0, 1, 1, 1, 1))
        patches = padded.unfold(1, 3, self._stride).unfold(2, 3, self._stride).permute(0, 1, 2, 4, 5, 3)
        return self._linear.forward_float32(patches.flatten(3).flatten(0, 2)).view(*patches.shape[:3], -1)


class SamEncoder:
    """SAM's ViT and neck, followed by two stride-2 convolutions."""

    def __init__(self, vision_config: VisionConfig, weights: CheckpointWeights, prefix: str, ops: Operators) -> None:
        hidden_size = vision_config.sam.hidden_size
        neck_channels = vision_config.neck_channels
        middle_channels, output_channels = vision_config.downsample_channels

        def load_conv3x3(name: str, out_channels: int, in_channels: int, stride: int) -> Conv3x3:
            return Conv3x3(weights.load_tensor(f"{prefix}.{name}.weight", out_channels, in_channels, 3, 3), stride, ops)

        self._ops = ops
        self._patch_embedding = load_patch_embedding(
            weights, f"{prefix}.patch_embed.proj", hidden_size, _PATCH_SIZE, ops
        )
        table = weights.load_float32_tensor(f"{prefix}.pos_embed", 1, _GRID_SIZES[0], _GRID_SIZES[0], hidden_size)[0]
        self._position_embeddings = {size: interpolate_position_embeddings(table, size) for size in _GRID_SIZES}
        global_layers = vision_config.global_attention_layer_indices
        self._layers = [
            SamLayer(
                vision_config.sam, weights, f"{prefix}.blocks.{i}", ops, use_window_attention=i not in global_layers
            )
            for i in range(vision_config.sam.layer_count)
        ]
        self._neck_proj = ops.create_linear(
            weights.load_tensor(f"{prefix}.neck.0.weight", neck_channels, hidden_size, 1, 1).flatten(1)
        )
        self._neck_norms = [weights.load_layer_norm(f"{prefix}.neck.{i}", neck_channels, _NORM_EPS) for i in (1, 3)]
        self._neck_conv = load_conv3x3("neck.2", neck_channels, neck_channels, stride=1)
        self._first_downsample = load_conv3x3("net_2", middle_channels, neck_channels, stride=2)
        self._second_downsample = load_conv3x3("net_3", output_channels, middle_channels, stride=2)

    def __call__(self, images: Sequence[Pixels]) -> Tensor:
        """Encode square `images`, all of `BASE_SIZE` or all of `TILE_SIZE`, to float32 [images, rows, columns, C]."""
        ops = self._ops
        grid_size = len(images[0]) // _PATCH_SIZE
        grid_shape = (len(images), grid_size, grid_size)
        x = self._position_embeddings[grid_size].repeat(len(images), 1)
        self._patch_embedding.add_to_residual(x, extract_patches(normalize_images(images, ops), _PATCH_SIZE))
        for layer in self._layers:
            layer(x, grid_size)
        x = self._neck_proj.forward_float32(x.to(ops.dtype))
        x = ops.apply_norm(x, *self._neck_norms[0]).unflatten(0, grid_shape)
        x = ops.apply_norm(self._neck_conv(x).flatten(0, 2), *self._neck_norms[1]).unflatten(0, grid_shape)
        return self._second_downsample(self._first_downsample(x))
