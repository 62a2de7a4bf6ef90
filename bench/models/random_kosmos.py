"""KOSMOS-2.5 with random weights, written by transformers: tiny, or at full size."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TINY_CONFIG = {
    "latent_query_num": 19,
    "vision_config": {"hidden_size": 24, "intermediate_size": 40, "head_dim": 8, "num_attention_heads": 2}
    | {"num_hidden_layers": 2, "max_num_patches": 64},
    "text_config": {"embed_dim": 48, "layers": 2, "ffn_dim": 80, "attention_heads": 4, "max_position_embeddings": 200},
}


def build_tokenizer(base_tokenizer=None, coordinate_count=4096):
    """Return a tokenizer with the released order of token ids, and `coordinate_count` tokens for each axis.

    `base_tokenizer` supplies cl100k's vocabulary and merges. Without it, text is tokenized as bytes.
    """
    vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = []
    if base_tokenizer:
        bpe_model = json.loads(base_tokenizer.to_str())["model"]
        vocabulary = sorted(bpe_model["vocab"], key=bpe_model["vocab"].get)[:100256]
        merges = list(map(tuple, bpe_model["merges"]))
        vocabulary += [f"<unused_{index}>" for index in range(21)]
    control_tokens = ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer = Tokenizer(
        models.BPE({token: token_id for token_id, token in enumerate(control_tokens + vocabulary)}, merges)
    )
    tokenizer.pre_tokenizer = (
        base_tokenizer.pre_tokenizer if base_tokenizer else pre_tokenizers.ByteLevel(add_prefix_space=False)
    )
    tokenizer.decoder = decoders.ByteLevel()
    tags = ["<mask>", "<ocr>", "<image>", "</image>", "</chunk>", "<bbox>", "</bbox>", "<md>"]
    tokenizer.add_special_tokens(
        [*control_tokens, *tags, *(f"<{axis}_{index}>" for index in range(coordinate_count) for axis in "xy")]
    )
    return tokenizer


def save_tiny_checkpoint(checkpoint_directory):
    """Write a seeded model of `TINY_CONFIG` and its tokenizer to `checkpoint_directory`, and return that path."""
    from transformers import Kosmos2_5Config, Kosmos2_5ForConditionalGeneration

    tokenizer = build_tokenizer(coordinate_count=20)
    config = Kosmos2_5Config(
        **TINY_CONFIG | {"text_config": TINY_CONFIG["text_config"] | {"vocab_size": tokenizer.get_vocab_size()}}
    )
    torch.manual_seed(0)
    model = Kosmos2_5ForConditionalGeneration(config)
    # The embeddings stay small. Otherwise the tied LM head would predict each input token again.
    for name, parameter in model.named_parameters():
        parameter.data += torch.randn_like(parameter) * (0.03 if "embed_tokens" in name else 0.3)
    model.text_model.model.embed_tokens.weight.data[1:3] = 0  # The model never generates <pad> or </s>.
    model.save_pretrained(checkpoint_directory)
    tokenizer.save(str(checkpoint_directory / "tokenizer.json"))
    return checkpoint_directory


def build_reference_inputs(processor, image, task_prompt):
    """Return transformers' model inputs for a PIL `image` and `task_prompt`, using its own image processor."""
    from transformers.models.kosmos2_5.image_processing_pil_kosmos2_5 import Kosmos2_5ImageProcessorPil

    token_to_id = processor.tokenizer.token_to_id
    image_span_length = processor.build_ocr_prompt([None]).count(token_to_id("<image>"))
    latent_count = image_span_length - 2  # Excludes the <image> and </image> delimiters.
    image_processor = Kosmos2_5ImageProcessorPil(max_patches=processor.image_processor.max_patches)
    patches = image_processor(image, return_tensors="pt").flattened_patches
    task_token_ids = processor.tokenizer.encode(task_prompt).ids
    input_ids = [0, token_to_id("<image>"), *[0] * latent_count, token_to_id("</image>"), *task_token_ids]
    inputs = {
        "input_ids": input_ids,
        "image_embeds_position_mask": [0, -1, *[1] * latent_count, -1, *[0] * len(task_token_ids)],
        "attention_mask": [1] * len(input_ids),
    }
    return {name: torch.tensor([row]) for name, row in inputs.items()} | {"flattened_patches": patches}
