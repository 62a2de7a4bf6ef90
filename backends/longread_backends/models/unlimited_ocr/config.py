"""Parse Unlimited-OCR's config.json, in either the released format or the format that transformers saves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from longread_backends.protocol.errors import ModelError

# The released config.json omits these values, because the model's code defines them.
_TEXT_CONFIG_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
_DEFAULT_IMAGE_TOKEN_ID = 128_815
_VISION_MLP_RATIO = 4  # intermediate_size / hidden_size

_SUPPORTED_VALUES = {
    "topk_method": "greedy",
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": False,
    "use_mla": False,
    "scoring_func": "softmax",
    "hidden_act": "silu",
}


@dataclass(frozen=True)
class VisionTowerConfig:
    """The dimensions of the SAM or the CLIP transformer."""

    hidden_size: int
    intermediate_size: int
    layer_count: int
    head_count: int


@dataclass(frozen=True)
class VisionConfig:
    """The dimensions of DeepEncoder: SAM, a convolutional downsampler and CLIP, in series."""

    sam: VisionTowerConfig
    global_attention_layer_indices: tuple[int, ...]  # The other SAM layers use window attention.
    neck_channels: int
    downsample_channels: tuple[int, int]  # The output channels of the two stride-2 convolutions.
    clip: VisionTowerConfig
    clip_patches_per_side: int  # The grid size of CLIP's trained position embeddings.


def get_image_token_id(hf_config: Mapping[str, Any]) -> int:
    """Return the token ID of `<image>`."""
    return int(hf_config.get("image_token_id", _DEFAULT_IMAGE_TOKEN_ID))


def parse_text_config(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the decoder config with the keys of a Llama config, plus `sliding_window` and `first_k_dense_replace`.

    Raise `ModelError` for Unlimited-OCR-2 and for unsupported decoder settings.
    """
    if hf_config.get("sparse_attention_config"):  # Version 2 has the same `model_type` as version 1.
        raise ModelError("The model is Unlimited-OCR-2, which Longread does not support yet; use baidu/Unlimited-OCR.")
    text_config: dict[str, Any] = _TEXT_CONFIG_DEFAULTS | (hf_config.get("text_config") or hf_config["language_config"])
    for key, supported_value in _SUPPORTED_VALUES.items():
        if text_config.get(key, supported_value) != supported_value:
            raise ModelError(
                f"Unlimited-OCR with {key} set to {text_config[key]} is not supported; it must be {supported_value}."
            )
    if "text_config" in hf_config:
        return text_config | {"first_k_dense_replace": text_config["mlp_layer_types"].count("dense")}
    return text_config | {
        "head_dim": text_config["hidden_size"] // text_config["num_attention_heads"],
        "sliding_window": hf_config.get("sliding_window", text_config["sliding_window_size"]),
    }


def parse_vision_config(hf_config: Mapping[str, Any]) -> VisionConfig:
    """Parse the `vision_config` entry of the top-level `hf_config`, in either format."""
    vision_config = hf_config["vision_config"]
    if "sam_config" in vision_config:
        sam_config = vision_config["sam_config"]
        clip_config = vision_config["encoder_config"]
        sam = _parse_transformers_tower(sam_config, "mlp_dim")
        clip = _parse_transformers_tower(clip_config, "intermediate_size")
    else:
        sam_config = vision_config["width"]["sam_vit_b"]
        clip_config = vision_config["width"]["clip-l-14-224"]
        sam = _parse_released_tower(sam_config)
        clip = _parse_released_tower(clip_config)
    middle_channels, output_channels = sam_config["downsample_channels"]
    return VisionConfig(
        sam=sam,
        global_attention_layer_indices=tuple(sam_config["global_attn_indexes"]),
        neck_channels=middle_channels // 2,
        downsample_channels=(middle_channels, output_channels),
        clip=clip,
        clip_patches_per_side=clip_config["image_size"] // clip_config["patch_size"],
    )


def _parse_released_tower(tower: Mapping[str, Any]) -> VisionTowerConfig:
    return VisionTowerConfig(tower["width"], _VISION_MLP_RATIO * tower["width"], tower["layers"], tower["heads"])


def _parse_transformers_tower(tower: Mapping[str, Any], intermediate_size_key: str) -> VisionTowerConfig:
    return VisionTowerConfig(
        tower["hidden_size"], tower[intermediate_size_key], tower["num_hidden_layers"], tower["num_attention_heads"]
    )
