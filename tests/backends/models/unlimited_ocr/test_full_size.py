"""Unlimited-OCR at full size, with random weights in the released names and shapes. This needs 23 GB of memory."""

import asyncio
import gc
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing
from multiprocessing import get_context

import pytest
import torch

from bench import EXPORT_DIRECTORY, UNLIMITED_OCR_DIRECTORY, export, recordings
from bench.models import random_unlimited
from bench.replay import RANDOM_WEIGHTS_DIRECTORY
from longread_backends.embedded.client import EmbeddedBackend
from longread_backends.model_executor.batch import ScheduledRequest
from longread_backends.model_executor.engine_args import EngineArgs
from longread_backends.model_executor.hardware import choose_operators
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_kernels.window import CausalQueryRange, Window
from tests.support import parity
from tests.support.engines import DEFAULT_SCHEDULER_CONFIG, EngineHarness, collect_token_ids

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
RELEASED_CHECKPOINT_DIRECTORY = next(
    (directory / "checkpoint" for directory in (UNLIMITED_OCR_DIRECTORY, EXPORT_DIRECTORY) if directory.is_dir()), None
)


@torch.inference_mode()
def compute_prefill_logits(checkpoint, device, request):
    """Prefill `request` in one forward pass, and return the logits of its last prompt token."""
    harness = EngineHarness(checkpoint, choose_operators(device, "float32"))  # Raises if any tensor is not loaded.
    runner = harness.create_runner(DEFAULT_SCHEDULER_CONFIG)
    prompt_len = len(request.prompt_token_ids)
    query_range = CausalQueryRange(Window(prompt_len, 128), 0, prompt_len, torch.arange(prompt_len).int().numpy())
    scheduled_request = ScheduledRequest(0, query_range, (), request.sampling_params, 1)
    runner.add_request(0, request)
    step_output = runner.launch_batch((scheduled_request,), [runner.embed_prompt_chunk(scheduled_request)])
    return harness.model.decoder.compute_logits(step_output._hidden_states).cpu()


def compute_actual_and_expected_logits(device):
    """Return the first-token logits of the engine and of transformers for one page, as NumPy arrays."""
    from bench.models import reference_unlimited

    torch.backends.cudnn.allow_tf32 = False
    checkpoint = random_unlimited.save_full_size_checkpoint(RANDOM_WEIGHTS_DIRECTORY, RELEASED_CHECKPOINT_DIRECTORY)
    inputs = reference_unlimited.prepare_inputs(checkpoint, [parity.create_noise_image((850, 1100))], tiled=False)
    request = GenerationRequest(
        tuple(inputs["input_ids"][0].tolist()), SamplingParams(1), parity.extract_images(inputs)
    )
    _, expected_logits = reference_unlimited.generate_greedy(
        reference_unlimited.load_model(checkpoint).to(device), inputs.to(device), 1
    )
    gc.collect()
    return compute_prefill_logits(checkpoint, device, request).numpy(), expected_logits.numpy()


@pytest.mark.skipif(RELEASED_CHECKPOINT_DIRECTORY is None, reason="needs Unlimited-OCR's released config and tokenizer")
@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def test_all_tensors_load_and_logits_match_transformers(device):
    pytest.importorskip("transformers.models.unlimited_ocr")
    # Use a subprocess, because the allocator would not return the memory to the operating system.
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        actual, expected = map(torch.from_numpy, executor.submit(compute_actual_and_expected_logits, device).result())
    print(f"Logit standard deviation: {expected.std():.2f}; max absolute error: {(actual - expected).abs().max():.1e}")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-2)


@pytest.mark.skipif(
    not (torch.cuda.is_available() and EXPORT_DIRECTORY.is_dir()), reason="needs a GPU and `bench.export`"
)
def test_first_request_in_each_image_mode_compiles_no_cuda_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    checkpoint = random_unlimited.save_full_size_checkpoint(RANDOM_WEIGHTS_DIRECTORY, RELEASED_CHECKPOINT_DIRECTORY)

    async def list_kernels_compiled_after_start():
        async with aclosing(EmbeddedBackend(EngineArgs(checkpoint, window=128))) as backend:
            start_time = time.perf_counter()
            await backend.start()
            startup_kernel_paths = {*tmp_path.rglob("*.cubin")}
            print(f"Ready in {time.perf_counter() - start_time:.1f} s, with {len(startup_kernel_paths)} kernels")
            for name, recording in export.load_exported_data("recordings").items():
                start_time = time.perf_counter()
                chunks = [chunk async for chunk in backend.generate(recordings.truncate_recording(recording).request)]
                print(f"{name}: {len(collect_token_ids(chunks))} tokens in {time.perf_counter() - start_time:.2f} s")
            return sorted(path.stem for path in {*tmp_path.rglob("*.cubin")} - startup_kernel_paths)

    assert asyncio.run(list_kernels_compiled_after_start()) == []
