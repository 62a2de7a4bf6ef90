"""A tiny Idefics3 checkpoint with random weights, written by transformers."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TILE_SIZE = 32
SPECIAL_TOKENS = [
    *("<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>"),
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    *("<doctag>", "</doctag>", "<text>", "</text>"),
]
EOS_TOKEN_ID = 256
IMAGE_TOKEN_ID = 259
SHORT_MAX_MODEL_LEN = 100  # Limits the output to a few dozen tokens.


def save_tiny_checkpoint(checkpoint_directory, max_model_len=600):
    """Write a seeded two-layer model and a byte-level tokenizer to `checkpoint_directory`, and return that path."""
    import torch
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(checkpoint_directory / "tokenizer.json"))
    (checkpoint_directory / "preprocessor_config.json").write_text(
        json.dumps({"size": {"longest_edge": 2 * TILE_SIZE}})
    )
    common_config = {"intermediate_size": 80, "num_hidden_layers": 2, "initializer_range": 0.3}
    text_config = {"hidden_size": 48, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8}
    text_config |= {
        "vocab_size": 256 + len(SPECIAL_TOKENS),
        "max_position_embeddings": max_model_len,
        "eos_token_id": EOS_TOKEN_ID,
        "pad_token_id": EOS_TOKEN_ID,
    }
    vision_config = {"hidden_size": 24, "num_attention_heads": 2, "image_size": TILE_SIZE, "patch_size": 8}
    config = Idefics3Config(
        text_config={"model_type": "llama", **common_config, **text_config},
        vision_config=common_config | vision_config,
        image_token_id=IMAGE_TOKEN_ID,
        scale_factor=2,
        pad_token_id=EOS_TOKEN_ID,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = Idefics3ForConditionalGeneration(config)
    # Biases are initialized to 0 and norm weights to 1, which would hide a tensor loaded under the wrong name.
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    model.save_pretrained(checkpoint_directory)
    return checkpoint_directory
