"""Unlimited-OCR checkpoints with random weights, in the released layout. It shares no code with the model loader."""

import json
import math
import shutil

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from longread_backends.models.checkpoint import resolve_checkpoint

SHARD_FILENAME = "model-00001-of-000001.safetensors"
SPECIAL_TOKENS = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<image>", "<|det|>", "<|/det|>"]
SPECIAL_TOKENS += ["<td>", "</td>", "<tr>", "</tr>"]


def iter_tensor_shapes(config):
    """Yield the name and shape of each tensor of a checkpoint whose config.json is `config`."""
    text_config = config["language_config"]
    clip_config, sam_config = config["vision_config"]["width"].values()
    hidden_size = text_config["hidden_size"]
    yield from ((f"model.sam_model.{name}", shape) for name, shape in _iter_sam_shapes(sam_config))
    yield from ((f"model.vision_model.{name}", shape) for name, shape in _iter_clip_shapes(clip_config))
    yield from _list_affine_shapes("model.projector.layers", hidden_size, 2 * clip_config["width"])
    yield from ((f"model.{name}", (hidden_size,)) for name in ("image_newline", "view_seperator", "norm.weight"))
    yield from (
        (f"{name}.weight", (text_config["vocab_size"], hidden_size)) for name in ("model.embed_tokens", "lm_head")
    )
    for index in range(text_config["num_hidden_layers"]):
        for name, shape in _iter_decoder_layer_shapes(text_config, is_dense=index == 0):
            yield f"model.layers.{index}.{name}.weight", shape


def _list_affine_shapes(name, output_size, *input_shape):
    """Return the (name, shape) pairs of a linear or convolution layer, or of a norm if `input_shape` is empty."""
    return (f"{name}.weight", (output_size, *input_shape)), (f"{name}.bias", (output_size,))


def _iter_sam_shapes(config):
    width = config["width"]
    middle_channels, output_channels = config["downsample_channels"]
    neck_channels = middle_channels // 2
    yield "pos_embed", (1, 64, 64, width)
    yield from _list_affine_shapes("patch_embed.proj", width, 3, 16, 16)
    for index in range(config["layers"]):
        relative_position_count = 127 if index in config["global_attn_indexes"] else 27
        yield from (
            (f"blocks.{index}.attn.rel_pos_{axis}", (relative_position_count, width // config["heads"]))
            for axis in "hw"
        )
        width_multiples = {"norm1": [1], "norm2": [1], "attn.qkv": [3, 1], "attn.proj": [1, 1]}
        for module_name, multiples in (width_multiples | {"mlp.lin1": [4, 1], "mlp.lin2": [1, 4]}).items():
            yield from _list_affine_shapes(
                f"blocks.{index}.{module_name}", *(width * multiple for multiple in multiples)
            )
    yield "neck.0.weight", (neck_channels, width, 1, 1)
    yield "neck.2.weight", (neck_channels, neck_channels, 3, 3)
    yield from _list_affine_shapes("neck.1", neck_channels)
    yield from _list_affine_shapes("neck.3", neck_channels)
    yield "net_2.weight", (middle_channels, neck_channels, 3, 3)
    yield "net_3.weight", (output_channels, middle_channels, 3, 3)


def _iter_clip_shapes(config):
    width = config["width"]
    yield "embeddings.class_embedding", (width,)
    yield "embeddings.patch_embedding.weight", (width, 3, 14, 14)
    yield from _list_affine_shapes("pre_layrnorm", width)
    yield "embeddings.position_embedding.weight", (257, width)
    width_multiples = {
        "layer_norm1": [1],
        "layer_norm2": [1],
        "self_attn.qkv_proj": [3, 1],
        "self_attn.out_proj": [1, 1],
    }
    for index in range(config["layers"]):
        for module_name, multiples in (width_multiples | {"mlp.fc1": [4, 1], "mlp.fc2": [1, 4]}).items():
            yield from _list_affine_shapes(
                f"transformer.layers.{index}.{module_name}", *(width * multiple for multiple in multiples)
            )


def _iter_decoder_layer_shapes(config, is_dense):
    hidden_size = config["hidden_size"]
    expert_intermediate_size = config["moe_intermediate_size"]
    expert_count = config["n_routed_experts"]
    yield from ((f"self_attn.{module_name}_proj", (hidden_size, hidden_size)) for module_name in "qkvo")
    yield from ((f"{module_name}_layernorm", (hidden_size,)) for module_name in ("input", "post_attention"))
    intermediate_sizes = {"mlp": config["intermediate_size"]}
    if not is_dense:
        yield "mlp.gate", (expert_count, hidden_size)
        intermediate_sizes = {f"mlp.experts.{index}": expert_intermediate_size for index in range(expert_count)}
        intermediate_sizes["mlp.shared_experts"] = expert_intermediate_size * config["n_shared_experts"]
    for name, intermediate_size in intermediate_sizes.items():
        yield from ((f"{name}.{module_name}_proj", (intermediate_size, hidden_size)) for module_name in ("gate", "up"))
        yield f"{name}.down_proj", (hidden_size, intermediate_size)


def _create_random_tensor(name, shape, generator, gains):
    """Return a float32 tensor. Matrices preserve their input's scale, times `gains[module name]` if there is one.

    No bias is 0 and no norm weight is 1, which would hide a tensor loaded under the wrong name.
    """
    x = torch.randn(shape, generator=generator, device=generator.device)
    if len(shape) == 1:
        return 0.1 * x + (1 if name.endswith(".weight") else 0)
    if "embed_tokens" in name or "pos_embed" in name or "position_embedding" in name:
        return x
    return x.mul_(gains.get(name.split(".")[-2], 1) / math.prod(shape[1:]) ** 0.5)


def _save_weights(checkpoint_directory, config, device, gains):
    """Write seeded bfloat16 weights for `config`, generated on `device`, as one safetensors shard with an index."""
    generator = torch.Generator(device).manual_seed(0)
    tensors = {
        name: _create_random_tensor(name, shape, generator, gains).bfloat16().cpu()
        for name, shape in iter_tensor_shapes(config)
    }
    save_file(tensors, checkpoint_directory / SHARD_FILENAME, {"format": "pt"})
    shard_index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, SHARD_FILENAME)}
    (checkpoint_directory / "model.safetensors.index.json").write_text(json.dumps(shard_index))


def save_full_size_checkpoint(checkpoint_directory, released_checkpoint_directory, device="cpu"):
    """Copy the released config and tokenizer, add random weights generated on `device`, and return the `Checkpoint`.

    A complete checkpoint that is already in `checkpoint_directory` is reused.
    """
    if not (checkpoint_directory / "model.safetensors.index.json").exists():
        shutil.copytree(
            released_checkpoint_directory, checkpoint_directory, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        _save_weights(checkpoint_directory, json.loads((checkpoint_directory / "config.json").read_text()), device, {})
    return resolve_checkpoint(str(checkpoint_directory))


def save_tiny_checkpoint(checkpoint_directory):
    """Write a three-layer model with a byte-level tokenizer and a window of 16, and return its `Checkpoint`."""
    vocabulary = {
        token: index for index, token in enumerate([*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())])
    }
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(checkpoint_directory / "tokenizer.json"))
    text_config = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "vocab_size": len(vocabulary)}
    text_config |= {"num_attention_heads": 3, "num_key_value_heads": 3, "max_position_embeddings": 32768}
    text_config |= {"n_routed_experts": 8, "n_shared_experts": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
    text_config |= {"first_k_dense_replace": 1, "bos_token_id": 0, "eos_token_id": 1, "sliding_window_size": 16}
    clip_config = {"width": 32, "layers": 2, "heads": 2, "image_size": 224, "patch_size": 14}
    sam_config = {"width": 16, "layers": 2, "heads": 2, "global_attn_indexes": [1], "downsample_channels": [16, 32]}
    config = {"model_type": "unlimited-ocr", "language_config": text_config, "sliding_window": 16, "image_token_id": 2}
    config["vision_config"] = {"width": {"clip-l-14-224": clip_config, "sam_vit_b": sam_config}}
    (checkpoint_directory / "config.json").write_text(json.dumps(_add_sglang_config(checkpoint_directory, config)))
    _save_weights(checkpoint_directory, config, "cpu", {"q_proj": 2, "lm_head": 3})
    return resolve_checkpoint(str(checkpoint_directory))


def _add_sglang_config(checkpoint_directory, config):
    """Write the config files that only SGLang's own model reads, and return `config` with the keys that it needs."""
    processor_config = {"candidate_resolutions": [[1024, 1024]], "downsample_ratio": 4, "patch_size": 16}
    processor_config |= {"processor_class": "UnlimitedOCRHFProcessor"}
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[0],
        "eos_token": SPECIAL_TOKENS[1],
    }
    tokenizer_config["pad_token"] = SPECIAL_TOKENS[1]
    (checkpoint_directory / "processor_config.json").write_text(json.dumps(processor_config))
    (checkpoint_directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    text_config = config["language_config"]
    projector_config = {"input_dim": 64, "n_embed": text_config["hidden_size"], "projector_type": "linear"}
    extra_config = {
        "architectures": ["UnlimitedOCRForCausalLM"],
        "projector_config": projector_config,
        "tile_tag": "2D",
    }
    return config | extra_config | text_config | {"language_config": text_config | {"use_mla": False}}
