"""Measure the overhead of drafting when no draft is useful: the released decoder is forced to emit random words."""

import random
import time
from dataclasses import replace

from bench import REPOSITORY_ROOT
from bench.teacher_forcing import TeacherForcingRunner
from longread.documents.pdf_file import PdfFile
from longread.runtime.model_resolution import get_default_model_name
from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.embedded.kv_blocks import count_max_kv_blocks
from longread_backends.embedded.memory_sizing import build_scheduler_config
from longread_backends.model_executor.hardware import choose_operators
from longread_backends.model_executor.loading import create_proposer_registry, load_multimodal_model
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_kernels.window import Window

# Decode steps, by the number of requests in a batch. A page has about 1,000 tokens.
STEP_COUNT_BY_BATCH_SIZE = {1: 600, 8: 400, 64: 200, 512: 200}


def measure_drafting_overhead(engines, requests_by_engine):
    """Return the extra step time of `engines[0]`, which drafts, as a ratio of that of `engines[1]`, which does not.

    The engines alternate steps, so that drift in the machine's speed affects both equally. The first step is excluded.
    """
    durations_by_engine = [[] for _ in engines]
    for engine, requests in zip(engines, requests_by_engine, strict=True):
        for request_id, request in enumerate(requests):
            engine.add_request(request_id, request)
    while not all(engine.is_idle for engine in engines):
        for engine, durations_seconds in zip(engines, durations_by_engine, strict=True):
            start_time = time.perf_counter()
            engine.run_step()
            durations_seconds.append(time.perf_counter() - start_time)
    drafting_seconds, baseline_seconds = (sum(durations_seconds[1:]) for durations_seconds in durations_by_engine)
    return drafting_seconds / baseline_seconds - 1


def main():
    checkpoint = resolve_checkpoint(get_default_model_name("cpu"))
    processor = load_processor(checkpoint)
    ops = choose_operators("cpu", "auto", supports_int8=processor.supports_int8)
    model = load_multimodal_model(checkpoint, ops)
    sample_page = PdfFile(REPOSITORY_ROOT / "examples/sample.pdf", None).rasterize_page(1, processor.image_processor)
    word_token_ids = sorted(token_id for token, token_id in processor.tokenizer.get_vocab().items() if token.isalpha())
    for batch_size, step_count in STEP_COUNT_BY_BATCH_SIZE.items():
        scheduler_config = replace(
            build_scheduler_config(processor, model, ops, None),
            max_running_requests=batch_size,
            chunked_prefill_size=batch_size,
            kv_block_count=batch_size * count_max_kv_blocks(Window(1, None), step_count, 0),
        )
        engines = []
        for _ in range(2):
            runner = TeacherForcingRunner(model, ops, scheduler_config)
            for request_id in range(batch_size):
                runner.target_token_ids[request_id] = random.Random(request_id).choices(word_token_ids, k=step_count)
            proposer_registry = create_proposer_registry(checkpoint, processor, ops)
            engines.append(EmbeddedEngine(runner, scheduler_config, processor, proposer_registry))
        baseline_request = GenerationRequest((0,), SamplingParams(step_count))
        drafting_request = replace(baseline_request, draft_text_layers=(sample_page.text_layer,))
        overhead = measure_drafting_overhead(
            engines, [[drafting_request] * batch_size, [baseline_request] * batch_size]
        )
        print(f"{batch_size} requests: {overhead:+.1%}", flush=True)


if __name__ == "__main__":
    main()
