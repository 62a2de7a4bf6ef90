"""Parse KOSMOS-2.5's config.json. The published file predates some keys, so the paper's values are the defaults."""

from typing import Any, NamedTuple

from longread_backends.models.checkpoint import Checkpoint
from longread_backends.protocol.errors import ModelError

PATCH_SIZE = 16  # Pixels per side.
BOS_TOKEN_ID = 0
EOS_TOKEN_ID = 2

_VISION_CONFIG_DEFAULTS = {
    "hidden_size": 1536,
    "intermediate_size": 3968,
    "head_dim": 64,
    "num_attention_heads": 24,
    "num_hidden_layers": 18,
    "layer_norm_eps": 1e-6,
    "max_num_patches": 4096,
    "dense_act_fn": "gelu_new",
}
_TEXT_CONFIG_DEFAULTS = {
    "vocab_size": 108481,
    "embed_dim": 1536,
    "layers": 24,
    "ffn_dim": 6144,
    "attention_heads": 16,
    "layer_norm_eps": 1e-5,
    "scale_embedding": True,
    "max_position_embeddings": 4096,
    "activation_function": "gelu",
}
_DEFAULT_LATENT_QUERY_COUNT = 2048


class KosmosConfig(NamedTuple):
    """The sections of config.json, with defaults applied."""

    vision_config: dict[str, Any]
    text_config: dict[str, Any]
    latent_query_count: int  # The number of embeddings that the resampler produces per image.


def load_config(checkpoint: Checkpoint) -> KosmosConfig:
    """Read the config of `checkpoint`. Raise `ModelError` if its activation functions are not those of KOSMOS-2.5."""
    hf_config = checkpoint.read_json("config.json")
    vision_config = _VISION_CONFIG_DEFAULTS | (hf_config.get("vision_config") or {})
    text_config = _TEXT_CONFIG_DEFAULTS | (hf_config.get("text_config") or {})
    vision_activation = vision_config["dense_act_fn"]
    text_activation = text_config["activation_function"]
    if (vision_activation, text_activation) != ("gelu_new", "gelu"):
        raise ModelError(
            f"The model {checkpoint.name} has dense_act_fn={vision_activation} and "
            f"activation_function={text_activation}; KOSMOS-2.5 requires gelu_new and gelu."
        )
    return KosmosConfig(vision_config, text_config, hf_config.get("latent_query_num", _DEFAULT_LATENT_QUERY_COUNT))
