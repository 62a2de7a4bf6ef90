"""Parity of granite-docling with transformers, on the released checkpoint."""

import asyncio
from contextlib import aclosing

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from bench import CORPUS_DIRECTORY
from bench.peers import build_transformers_inputs, load_transformers_processor
from longread.documents.pdf_file import PdfFile
from longread_backends.embedded.client import EmbeddedBackend
from longread_backends.model_executor.engine_args import EngineArgs
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from tests.support import SAMPLE_PDF_PATH, needs_corpus

SLOW_MARKS = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.mark.parametrize(
    "size", [(1275, 1650), (595, 842), (3000, 700), (513, 2050), (40, 40), (5000, 9), (1537, 2048)]
)
def test_prompt_and_pixels_match_transformers(granite_processor, granite_checkpoint, size):
    image = Image.effect_noise(size, 80).convert("RGB")
    expected_inputs = build_transformers_inputs(load_transformers_processor(granite_checkpoint.name), image)
    (pixels,) = granite_processor.image_processor.preprocess_image(image)
    assert list(granite_processor.build_ocr_prompt([pixels])) == expected_inputs["input_ids"][0].tolist()
    expected_last_tile = (expected_inputs["pixel_values"][0, -2].permute(1, 2, 0) * 127.5 + 127.5).round()
    assert np.array_equal(pixels[-512:, -512:], expected_last_tile)


@pytest.mark.parametrize(
    ("path", "page_number", "max_tokens"),
    [
        pytest.param(SAMPLE_PDF_PATH, 2, 150, marks=SLOW_MARKS),
        pytest.param(SAMPLE_PDF_PATH, 1, 2000, marks=SLOW_MARKS),
        pytest.param(
            CORPUS_DIRECTORY / "truth/docling/paper-table-page.pdf", 1, 2000, marks=[*SLOW_MARKS, needs_corpus]
        ),
    ],
    ids=["start", "sample", "paper"],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_float32_tokens_match_transformers_with_and_without_drafts(
    granite_processor, granite_checkpoint, path, page_number, max_tokens, device, monkeypatch
):
    _, image, text_layer, *_ = PdfFile(path, None).rasterize_page(page_number, granite_processor.image_processor)
    (pixels,) = granite_processor.image_processor.preprocess_image(image)
    sampling_params = SamplingParams(max_tokens, stop_token_ids=granite_processor.stop_token_ids)
    prompt_token_ids = granite_processor.build_ocr_prompt([pixels])

    async def collect_chunks(backend, draft_text_layers):
        request = GenerationRequest(prompt_token_ids, sampling_params, (pixels,), draft_text_layers)
        return [chunk async for chunk in backend.generate(request)]

    async def generate_with_and_without_drafts():
        async with aclosing(EmbeddedBackend(EngineArgs(granite_checkpoint, None, device, "float32"))) as backend:
            await backend.start()
            return await asyncio.gather(collect_chunks(backend, (text_layer,)), collect_chunks(backend, None))

    speculative_chunks, baseline_chunks = asyncio.run(generate_with_and_without_drafts())
    inputs = build_transformers_inputs(load_transformers_processor(granite_checkpoint.name), image)
    model = AutoModelForImageTextToText.from_pretrained(granite_checkpoint.name, dtype=torch.float32)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    output = model.to(device).generate(**inputs.to(device), max_new_tokens=max_tokens, do_sample=False, use_cache=True)
    expected_token_ids = output[0, inputs["input_ids"].shape[1] :].tolist()
    for chunks in (speculative_chunks, baseline_chunks):
        assert [token_id for chunk in chunks for token_id in chunk.token_ids] == expected_token_ids
    assert 2 * speculative_chunks[-1].finish_info.forward_passes < baseline_chunks[-1].finish_info.forward_passes
