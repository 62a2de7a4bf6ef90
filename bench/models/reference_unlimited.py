"""Unlimited-OCR in transformers: the reference for tests, and the baseline for benchmarks."""

import torch
from transformers import (
    PreTrainedTokenizerFast,
    UnlimitedOcrConfig,
    UnlimitedOcrForConditionalGeneration,
    UnlimitedOcrImageProcessor,
    UnlimitedOcrProcessor,
)


def load_model(checkpoint, dtype=torch.float32):
    """Load `checkpoint` into transformers' model, and assert that every tensor matches.

    The vision config is translated here, because transformers would otherwise assume the released tower sizes.
    """
    checkpoint_config = checkpoint.read_json("config.json")
    clip, sam = checkpoint_config["vision_config"]["width"].values()

    def build_tower_config(tower_config, intermediate_size_key):
        widths = {"hidden_size": tower_config["width"], intermediate_size_key: 4 * tower_config["width"]}
        return widths | {"num_hidden_layers": tower_config["layers"], "num_attention_heads": tower_config["heads"]}

    sam_config = build_tower_config(sam, "mlp_dim") | {
        key: sam[key] for key in ("global_attn_indexes", "downsample_channels")
    }
    sam_config["output_channels"] = sam["downsample_channels"][0] // 2
    vision_config = {"sam_config": sam_config, "encoder_config": build_tower_config(clip, "intermediate_size")}
    config = UnlimitedOcrConfig.from_dict(
        checkpoint_config | {"model_type": "unlimited_ocr", "vision_config": vision_config}
    )
    model, loading_info = UnlimitedOcrForConditionalGeneration.from_pretrained(
        checkpoint.directory, config=config, dtype=dtype, output_loading_info=True, use_kernels=False
    )
    assert not any(loading_info.values()), loading_info
    return model


def prepare_inputs(checkpoint, images, *, tiled):
    """Return transformers' inputs for the PIL `images`, with the model card's prompt. `tiled` selects gundam mode."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(checkpoint.fetch_file("tokenizer.json")))
    text = "<image>" * len(images) + ("Multi page parsing." if len(images) > 1 else "document parsing.")
    processor = UnlimitedOcrProcessor(UnlimitedOcrImageProcessor(), tokenizer)
    options = {"crop_to_patches": tiled, "add_special_tokens": False, "return_tensors": "pt"}
    return processor(images=images, text=tokenizer.convert_ids_to_tokens(0) + text, **options)


def generate_greedy(model, inputs, output_length, no_repeat_ngram=None):
    """Return `output_length` greedy token ids, ignoring the stop token, and their logits [output_length, vocab_size].

    `no_repeat_ngram` is an optional `NoRepeatNgramParams`.
    """
    no_repeat_options = (
        {"no_repeat_ngram_size": no_repeat_ngram.ngram_size, "no_repeat_ngram_window_size": no_repeat_ngram.window_size}
        if no_repeat_ngram
        else {}
    )
    options = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None, "pad_token_id": 1}
    model.generation_config.update(allow_custom_entries=True, **{"no_repeat_ngram_size": None} | no_repeat_options)
    result = model.generate(**inputs, max_new_tokens=output_length, do_sample=False, **options)
    return result.sequences[0, -output_length:].tolist(), torch.cat(result.logits).cpu()
