"""The vision encoder of DocOwl2."""

import numpy as np
from torch import Tensor

from longread_backends.models.docowl.config import PATCH_MERGE_SIZE, DocOwlConfig
from longread_backends.models.vit import VitConfig, VitLayer, extract_patches, load_patch_embedding
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import Pixels
from longread_kernels.attention_metadata import build_attention_metadata
from longread_kernels.operators import Activation, Linear, Operators
from longread_kernels.transfer import copy_to_device
from longread_kernels.window import build_image_query_ranges

_CLIP_IMAGE_MEAN = 0.48145466, 0.4578275, 0.40821073
_CLIP_IMAGE_STD = 0.26862954, 0.26130258, 0.27577711
_SUBMODULE_NAMES = "input_layernorm", "dense", "post_attention_layernorm"


class DocOwlTileEncoder:
    """CLIP's ViT over one tile, followed by the H-Reducer."""

    def __init__(self, config: DocOwlConfig, weights: CheckpointWeights, ops: Operators) -> None:
        prefix = "model.vision_model"
        vision_config = config.vision_config
        hidden_size = vision_config["hidden_size"]
        norm_eps = vision_config.get("layer_norm_eps", 1e-6)
        self._ops = ops
        self._patch_size = vision_config["patch_size"]
        self._patch_embedding = load_patch_embedding(
            weights, f"{prefix}.embeddings.patch_embed", hidden_size, self._patch_size, ops, has_bias=False
        )
        self._position_embeddings = weights.load_float32_tensor(
            f"{prefix}.embeddings.position_embedding", 1, 1 + config.patches_per_side**2, hidden_size
        )[0]
        class_embedding = weights.load_float32_tensor(f"{prefix}.embeddings.cls_token", 1, 1, hidden_size)[0, 0]
        self._position_embeddings[0] += class_embedding
        self._pre_norm = weights.load_layer_norm(f"{prefix}.embeddings.pre_layernorm", hidden_size, norm_eps)
        head_count = vision_config["num_attention_heads"]
        layer_config = VitConfig(
            hidden_size, vision_config["intermediate_size"], head_count, norm_eps, _SUBMODULE_NAMES
        )
        self._layers = [
            _load_layer(layer_config, weights, f"{prefix}.encoder.layers.{i}", ops)
            for i in range(vision_config["num_hidden_layers"])
        ]
        self._post_norm = weights.load_layer_norm(f"{prefix}.post_layernorm", hidden_size, norm_eps)
        self._reducer = _HReducer(hidden_size, config.text_config["hidden_size"], weights, "model.vision2text", ops)

    def __call__(self, tile: Pixels) -> Tensor:
        """Encode `tile` to float32 [patches / PATCH_MERGE_SIZE, decoder hidden_size], in row-major order."""
        ops = self._ops
        x = self._position_embeddings.clone()
        normalized_tile = ((tile / 255 - _CLIP_IMAGE_MEAN) / _CLIP_IMAGE_STD).astype(np.float32)
        pixels = copy_to_device(normalized_tile, ops.device).to(ops.dtype)
        self._patch_embedding.add_to_residual(x[1:], extract_patches(pixels[None], self._patch_size))
        x = ops.apply_norm(x, *self._pre_norm).float()
        attention_metadata = build_attention_metadata(build_image_query_ranges(1, len(x)), ops.device)
        for layer in self._layers:
            layer(x, attention_metadata)
        return self._reducer(ops.apply_norm(x[1:], *self._post_norm))


def _load_layer(config: VitConfig, weights: CheckpointWeights, prefix: str, ops: Operators) -> VitLayer:
    """Load the ViT layer `prefix`, reordering its QKV rows from [heads, 3, head_dim] to [3, heads, head_dim]."""
    qkv = weights.load_linear(f"{prefix}.self_attn.query_key_value", 3 * config.hidden_size, config.hidden_size)
    weight, bias = (tensor.unflatten(0, (config.head_count, 3, -1)).transpose(0, 1).flatten(0, 2) for tensor in qkv)
    return VitLayer(config, weights, prefix, ops, (weight, bias), Activation.QUICK_GELU)


class _HReducer:
    """Two 1 by 4 convolutions that merge horizontally adjacent patches, followed by a projection to `output_size`.

    Each convolution's stride equals its width, so it is a linear layer over four concatenated patches. The first one
    outputs four patches, already in the layout that the second one takes.
    """

    def __init__(
        self, hidden_size: int, output_size: int, weights: CheckpointWeights, prefix: str, ops: Operators
    ) -> None:
        def load_conv(name: str, out_channels: int, activation: Activation) -> Linear:
            kernel = weights.load_tensor(f"{prefix}.{name}.weight", out_channels, hidden_size, 1, PATCH_MERGE_SIZE)
            bias = weights.load_tensor(f"{prefix}.{name}.bias", out_channels)
            return ops.create_linear(kernel[:, :, 0].transpose(1, 2).flatten(1), bias, activation)

        self._first_conv = load_conv("reducer_before.0", PATCH_MERGE_SIZE * hidden_size, Activation.GELU)
        self._second_conv = load_conv("reducer", hidden_size, Activation.NONE)
        self._projector = ops.create_linear(*weights.load_linear(f"{prefix}.visual_fc", output_size, hidden_size))
        for unused_name in ("ln_q.weight", "ln_q.bias", "vit_eos"):
            weights.discard_tensor(f"{prefix}.{unused_name}")

    def __call__(self, patches: Tensor) -> Tensor:
        """Reduce `patches`, [patches, hidden_size], to float32 [patches / PATCH_MERGE_SIZE, output_size]."""
        patch_groups = patches.view(len(patches) // PATCH_MERGE_SIZE, -1)
        return self._projector.forward_float32(self._second_conv(self._first_conv(patch_groups)))
