"""Parse DocOwl2's config.json, for both the processor and the model."""

from typing import Any, NamedTuple

from longread_backends.models.checkpoint import Checkpoint
from longread_backends.protocol.errors import ModelError

IMAGE_TOKEN_ID = 0  # This is `<unk>`, which a tokenizer with byte fallback never produces.
BOS_TOKEN_ID = 1
EOS_TOKEN_ID = 2
PATCH_MERGE_SIZE = 4  # The H-Reducer merges this many horizontally adjacent patches into one token.


class DocOwlConfig(NamedTuple):
    """The sections of config.json. `text_config` has the keys of a Llama config."""

    text_config: dict[str, Any]
    vision_config: dict[str, Any]
    compressor_config: dict[str, Any]

    @property
    def patches_per_side(self) -> int:
        """The number of patches along each side of a tile."""
        return int(self.vision_config["image_size"] // self.vision_config["patch_size"])

    @property
    def image_tokens_per_page(self) -> int:
        """The token count of one tile after the H-Reducer, plus the end-of-image token."""
        return self.patches_per_side**2 // PATCH_MERGE_SIZE + 1


def load_config(checkpoint: Checkpoint) -> DocOwlConfig:
    """Read the config of `checkpoint`. Raise `ModelError` unless it has a 1x4 H-Reducer and a compressor."""
    hf_config = checkpoint.read_json("config.json")
    visual_config = hf_config["visual_config"]
    head_count = hf_config["num_attention_heads"]
    if visual_config["visual_hreducer"].get("conv_shape", "1x4") != "1x4" or "visual_hrcompressor" not in visual_config:
        raise ModelError(
            f"The model {checkpoint.name} is not DocOwl2, whose visual_config has visual_hrcompressor "
            "and a visual_hreducer with conv_shape 1x4."
        )
    defaults = {
        "head_dim": hf_config["hidden_size"] // head_count,
        "num_key_value_heads": head_count,
        "rope_theta": 10000,
    }
    return DocOwlConfig(defaults | hf_config, visual_config["visual_model"], visual_config["visual_hrcompressor"])
