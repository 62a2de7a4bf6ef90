"""Vision transformer (ViT) building blocks that several model families share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from longread_backends.models.layers import Mlp
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.operators import Activation, Linear, Operators
from longread_kernels.transfer import copy_to_device


@dataclass(frozen=True)
class VitConfig:
    """The dimensions of a `VitLayer`, and the checkpoint's names for its submodules."""

    hidden_size: int
    intermediate_size: int
    head_count: int
    norm_eps: float
    # The attention norm, the attention output projection and the MLP norm.
    submodule_names: tuple[str, str, str] = "layer_norm1", "out_proj", "layer_norm2"


class VitLayer:
    """A pre-norm CLIP or SigLIP layer. The caller loads the fused QKV projection, whose layout varies by checkpoint."""

    def __init__(
        self,
        config: VitConfig,
        weights: CheckpointWeights,
        prefix: str,
        ops: Operators,
        qkv_weight_and_bias: tuple[Tensor, Tensor],
        activation: Activation,
    ) -> None:
        self._ops = ops
        self._head_count = config.head_count
        hidden_size = config.hidden_size
        intermediate_size = config.intermediate_size
        attention_norm_name, out_proj_name, mlp_norm_name = config.submodule_names
        self._attention_norm = weights.load_layer_norm(f"{prefix}.{attention_norm_name}", hidden_size, config.norm_eps)
        self._qkv_proj = ops.create_linear(*qkv_weight_and_bias)
        self._out_proj = ops.create_linear(
            *weights.load_linear(f"{prefix}.self_attn.{out_proj_name}", hidden_size, hidden_size)
        )
        self._mlp = Mlp(
            ops,
            weights.load_layer_norm(f"{prefix}.{mlp_norm_name}", hidden_size, config.norm_eps),
            ops.create_linear(*weights.load_linear(f"{prefix}.mlp.fc1", intermediate_size, hidden_size), activation),
            ops.create_linear(*weights.load_linear(f"{prefix}.mlp.fc2", hidden_size, intermediate_size)),
        )

    def __call__(self, hidden_states: Tensor, attention_metadata: AttentionMetadata) -> None:
        """Update `hidden_states`, [tokens, hidden_size] in float32, in place."""
        qkv = self._qkv_proj(self._ops.apply_norm(hidden_states, *self._attention_norm))
        qkv = qkv.unflatten(1, (3, self._head_count, -1))
        self._out_proj.add_to_residual(hidden_states, self._ops.compute_attention(attention_metadata, *qkv.unbind(1)))
        self._mlp(hidden_states)


def load_patch_embedding(
    weights: CheckpointWeights, prefix: str, hidden_size: int, patch_size: int, ops: Operators, *, has_bias: bool = True
) -> Linear:
    """Load the patch embedding convolution `prefix` as a linear layer over the rows that `extract_patches` returns."""
    kernel = weights.load_tensor(f"{prefix}.weight", hidden_size, 3, patch_size, patch_size)
    bias = weights.load_tensor(f"{prefix}.bias", hidden_size) if has_bias else None
    return ops.high_precision.create_linear(kernel.permute(0, 2, 3, 1).flatten(1), bias)


def split_into_tiles(image: Pixels, tile_size: int) -> list[Pixels]:
    """Return views of the `tile_size` by `tile_size` pixel tiles of `image`, in row-major order."""
    tops, lefts = (range(0, length, tile_size) for length in image.shape[:2])
    return [image[top : top + tile_size, left : left + tile_size] for top in tops for left in lefts]


def normalize_images(images: Sequence[Pixels], ops: Operators) -> Tensor:
    """Stack equally sized `images` to [images, height, width, 3], scaled to [-1, 1], in `ops.dtype` on `ops.device`."""
    return (copy_to_device(np.stack(images), ops.device) / 127.5 - 1).to(ops.dtype)


def extract_patches(feature_maps: Tensor, patch_size: int) -> Tensor:
    """Flatten each square patch of `feature_maps`, [images, height, width, channels], to one row.

    Return [patches, patch_size * patch_size * channels], with each image's patches in row-major order.
    """
    _, _, width, channels = feature_maps.shape
    return (
        feature_maps.reshape(-1, patch_size, width // patch_size, patch_size * channels)
        .transpose(1, 2)
        .reshape(-1, patch_size * patch_size * channels)
    )
