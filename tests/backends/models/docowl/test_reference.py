"""Check this project's own DocOwl2 reference implementation against transformers' Llama and the published size."""

import math

import torch

from tests.support import docowl


def test_reference_decoder_matches_llama_for_each_modality(tiny_docowl_checkpoint):
    from transformers import LlamaConfig, LlamaForCausalLM

    reference = docowl.ReferenceDocOwl(tiny_docowl_checkpoint.directory)
    llama_config = LlamaConfig(**{key: value for key, value in reference.config.items() if key != "model_type"})
    llama = LlamaForCausalLM(llama_config).eval()
    for modality_index in (0, 1):
        suffix = f".multiway.{modality_index}"
        weights = {name.replace(suffix, ""): tensor for name, tensor in reference.weights.items()}
        llama.load_state_dict({name: weights[name.removeprefix("model.")] for name in llama.state_dict()})
        embeddings = torch.randn(9, docowl.TINY_CONFIG["hidden_size"])
        expected_logits = llama(inputs_embeds=embeddings[None]).logits[0, -1]
        actual_logits = reference.compute_logits(embeddings, [modality_index] * 9)
        torch.testing.assert_close(actual_logits, expected_logits, atol=1e-3, rtol=1e-3)


def test_tensor_shapes_sum_to_published_parameter_count():
    shapes = docowl.build_tensor_shapes(
        hidden_size=4096,
        intermediate_size=11008,
        layer_count=32,
        vocab_size=32000,
        compressor_intermediate_size=11008,
        vision_hidden_size=1024,
        vision_intermediate_size=4096,
        vision_layer_count=24,
        tile_size=504,
        patch_size=14,
    )
    assert sum(map(math.prod, shapes.values())) == 8_563_559_424
