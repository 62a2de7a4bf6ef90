"""Compare full-size KOSMOS-2.5 and DAN, with random weights, with their reference implementations.

KOSMOS-2.5 is forced to emit the lines of a page's text layer, with each box edge off by up to two pixels. A second task
on the same page measures the prefix cache. A reference is timed on its first tokens only, which favors it, because
later tokens cost more.
"""

import random
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import override

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, Kosmos2_5Config
from transformers.generation.streamers import BaseStreamer

from bench.models import random_kosmos
from bench.models.reference_dan import ReferenceDan
from bench.pages import BORN_DIGITAL_PAGES, list_pages, render_corpus_page
from bench.teacher_forcing import TeacherForcingRunner
from longread.pipeline.requests import build_page_request
from longread.runtime.model_resolution import get_default_model_name
from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.embedded.memory_sizing import build_scheduler_config
from longread_backends.model_executor.hardware import choose_operators
from longread_backends.model_executor.loading import create_proposer_registry, load_multimodal_model
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.models.processor import PromptMessage
from longread_kernels.cpu.jit import HAS_BFLOAT16

BENCHMARK_PAGE = list_pages(BORN_DIGITAL_PAGES)[0]
REFERENCE_TOKEN_COUNT = 40
_MAX_BOX_ERROR_PIXELS = 2
_DAN_OUTPUT_LENGTH = 600  # Tokens, which is the length of a handwritten letter.


def measure_engine_timings(checkpoint, requests_with_token_ids):
    """Run each (request, forced output token ids) pair in sequence on one CPU engine, with prefix caching.

    Yield for each its time to first token in seconds, its decode seconds, and its forward pass count.
    """
    processor = load_processor(checkpoint)
    ops = choose_operators("cpu", "auto")
    model = load_multimodal_model(checkpoint, ops)
    scheduler_config = build_scheduler_config(processor, model, ops, processor.window)
    runner = TeacherForcingRunner(model, ops, scheduler_config)
    engine = EmbeddedEngine(runner, scheduler_config, processor, create_proposer_registry(checkpoint, processor, ops))
    for request_id, (request, token_ids) in enumerate(requests_with_token_ids):
        runner.target_token_ids[request_id] = token_ids
        sampling_params = replace(request.sampling_params, max_tokens=len(token_ids))
        timestamps = [time.perf_counter()]
        engine.add_request(request_id, replace(request, sampling_params=sampling_params, use_prefix_cache=True))
        while not engine.is_idle:
            timestamps += (time.perf_counter() for _, chunk in engine.run_step().events if chunk.token_ids)
        yield timestamps[1] - timestamps[0], timestamps[-1] - timestamps[1], len(timestamps) - 1


def print_comparison(model_name, token_ids, engine_timing, reference_timing):
    """Print an item of `measure_engine_timings` against the times extrapolated from a `TimingStreamer`."""
    ttft_seconds, decode_seconds, forward_pass_count = engine_timing
    reference_ttft_seconds, reference_seconds_per_token = reference_timing
    reference_decode_seconds = reference_seconds_per_token * (len(token_ids) - 1)
    decode_speedup = reference_decode_seconds / decode_seconds
    page_speedup = (reference_ttft_seconds + reference_decode_seconds) / (ttft_seconds + decode_seconds)
    print(f"{model_name}: {len(token_ids)} tokens in {forward_pass_count} forward passes.")
    print(f"  Time to first token {ttft_seconds:.1f} s against {reference_ttft_seconds:.1f}.")
    print(f"  Decoding {decode_seconds:.1f} s against {reference_decode_seconds:.1f}: {decode_speedup:.1f}x.")
    print(f"  The whole page: {page_speedup:.1f}x.", flush=True)


class TimingStreamer(BaseStreamer):
    """A transformers streamer that records when it receives the prompt and each token.

    `end` sets `latencies_seconds` to the time to first token and the mean time per later token.
    """

    def __init__(self):
        self.timestamps = []

    @override
    def put(self, value):
        self.timestamps.append(time.perf_counter())

    @override
    def end(self):
        prompt_time, first_token_time, *later_times = self.timestamps
        self.latencies_seconds = first_token_time - prompt_time, (later_times[-1] - first_token_time) / len(later_times)


def build_kosmos_token_ids(processor, request):
    """Return the token ids of the request's text layer in KOSMOS-2.5's markup, with seeded noise on the boxes."""
    rng = random.Random(0)
    edge_scales = processor.image_processor.get_resized_size(*request.image_size) * 2  # (width, height, width, height)
    text = ""
    for line in request.draft_text_layers[0]:
        coordinates = [
            max(0, round(edge * scale + rng.triangular(-_MAX_BOX_ERROR_PIXELS, _MAX_BOX_ERROR_PIXELS)))
            for edge, scale in zip(line.box, edge_scales, strict=True)
        ]
        text += "".join(processor.markup.format_header("", coordinates)) + line.text.strip() + "\n"
    return processor.tokenizer.encode(text).ids


def benchmark_kosmos(checkpoint_directory):
    """Write a full-size KOSMOS-2.5 to `checkpoint_directory`, and compare the engine with transformers on it."""
    model = AutoModelForImageTextToText.from_config(Kosmos2_5Config(), dtype=torch.bfloat16).eval()
    model.save_pretrained(checkpoint_directory)
    base_tokenizer = load_processor(resolve_checkpoint(get_default_model_name("cpu"))).tokenizer
    random_kosmos.build_tokenizer(base_tokenizer).save(str(checkpoint_directory / "tokenizer.json"))
    checkpoint = resolve_checkpoint(str(checkpoint_directory))
    processor = load_processor(checkpoint)
    page = render_corpus_page(BENCHMARK_PAGE, processor.image_processor)
    request = build_page_request(processor, [page], use_draft=True)
    if not HAS_BFLOAT16:
        model = model.float()
    streamer = TimingStreamer()
    inputs = random_kosmos.build_reference_inputs(processor, Image.fromarray(request.images[0]), "<ocr>")
    inputs["flattened_patches"] = inputs["flattened_patches"].to(model.dtype)
    length_options = {"max_new_tokens": REFERENCE_TOKEN_COUNT, "min_new_tokens": REFERENCE_TOKEN_COUNT}
    model.generate(**inputs, **length_options, do_sample=False, streamer=streamer)
    del model
    token_ids = build_kosmos_token_ids(processor, request)
    markdown_messages = [PromptMessage("user", [*request.images, "<md>"]), PromptMessage("assistant", ())]
    markdown_request = replace(request, prompt_token_ids=processor.build_chat_prompt(markdown_messages))
    ocr_timing, markdown_timing = measure_engine_timings(
        checkpoint, [(request, token_ids), (markdown_request, token_ids[:2])]
    )
    print_comparison("KOSMOS-2.5", token_ids, ocr_timing, streamer.latencies_seconds)
    prefix_cache_speedup = ocr_timing[0] / markdown_timing[0]
    print(f"  The second task's first token: {markdown_timing[0]:.2f} s, {prefix_cache_speedup:.0f}x sooner.")


def benchmark_dan(checkpoint_directory):
    """Write a full-size DAN to `checkpoint_directory`, and compare the engine with upstream's modules on it.

    The request has no drafts, as for a scan.
    """
    reference = ReferenceDan(layer_count=8)
    checkpoint = resolve_checkpoint(str(reference.save_checkpoint(checkpoint_directory / "dan.pt")))
    processor = load_processor(checkpoint)
    page = render_corpus_page(BENCHMARK_PAGE, processor.image_processor)
    request = build_page_request(processor, [page], use_draft=False)
    streamer = TimingStreamer()
    streamer.put(None)
    for token in islice(reference.generate_tokens(request.images[0]), REFERENCE_TOKEN_COUNT):
        streamer.put(token)
    streamer.end()
    token_ids = processor.tokenizer.encode("\n".join(line.text for line in page.text_layer)).ids[:_DAN_OUTPUT_LENGTH]
    (engine_timing,) = measure_engine_timings(checkpoint, [(request, token_ids)])
    print_comparison("DAN", token_ids, engine_timing, streamer.latencies_seconds)


def main():
    for run_benchmark in (benchmark_dan, benchmark_kosmos):
        with tempfile.TemporaryDirectory() as checkpoint_directory:
            run_benchmark(Path(checkpoint_directory))


if __name__ == "__main__":
    main()
