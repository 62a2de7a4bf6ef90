"""transformers' outputs for a tiny Unlimited-OCR, as plain data that can be exported."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from longread_backends.protocol.generation import GenerationRequest, NoRepeatNgramParams, SamplingParams

OUTPUT_LENGTH = 60  # nearly four of the tiny model's windows
NO_REPEAT_NGRAM = NoRepeatNgramParams(2, 40)  # short enough to bind on random weights
CASE_CONFIGS = {  # the page sizes, and whether the page is tiled
    "gundam": ([(700, 1050)], True),
    "base": ([(900, 500)], False),
    "two pages": ([(600, 800), (1300, 700)], False),
    "five pages": ([(300 + 100 * i, 500) for i in range(5)], False),
}


class ParityCase(NamedTuple):
    request: GenerationRequest
    token_ids: list[int]
    logprobs: list[float]


def create_noise_image(size):
    """Return coarse noise, so that a misordered visual token changes the result."""
    coarse = np.random.default_rng(size).integers(0, 256, (20, 20, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.NEAREST)


def extract_images(inputs):
    """Return the processor's pixel values as uint8 images, with the tiles joined into one mosaic."""
    images = list(inputs["pixel_values"])
    if inputs["num_local_patches"][0]:
        columns, _ = inputs["patches_grid"][0]
        images.insert(0, torch.cat([torch.cat(list(row), 2) for row in inputs["pixel_values_local"].split(columns)], 1))
    return tuple(((image.permute(1, 2, 0) + 1) * 127.5).round().byte().numpy() for image in images)


def build_parity_cases(checkpoint):
    from bench.models import reference_unlimited

    model = reference_unlimited.load_model(checkpoint)
    cases = {}
    for name, (sizes, tiled) in CASE_CONFIGS.items():
        inputs = reference_unlimited.prepare_inputs(
            checkpoint, [create_noise_image(size) for size in sizes], tiled=tiled
        )
        token_ids, logits = reference_unlimited.generate_greedy(model, inputs, OUTPUT_LENGTH, NO_REPEAT_NGRAM)
        prompt_token_ids = tuple(inputs["input_ids"][0].tolist())
        sampling_params = SamplingParams(OUTPUT_LENGTH, no_repeat_ngram=NO_REPEAT_NGRAM)
        logprobs = logits.log_softmax(-1)[torch.arange(OUTPUT_LENGTH), token_ids].tolist()
        request = GenerationRequest(prompt_token_ids, sampling_params, extract_images(inputs), ((),))
        cases[name] = ParityCase(request, token_ids, logprobs)
    return cases
