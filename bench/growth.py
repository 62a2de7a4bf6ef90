"""Measure KV usage and decode step time against output length, for R-SWA and for full attention."""

import random
import time
from dataclasses import replace
from statistics import median

from bench.teacher_forcing import ScriptedProposerRegistry
from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS

REQUEST_COUNT = 32
PROMPT_LENGTH = 278
OUTPUT_LENGTH = 8192
MEASUREMENT_INTERVAL_TOKENS = 512
TIMED_STEP_COUNT = 16


def measure_growth_curve(harness, window):
    """Return [output length, KV slots per request, seconds per step] for each measurement interval.

    `harness` is a `ReplayHarness`, and `window` is None for full attention. Each interval starts with timed one-token
    steps, and correct drafts then skip ahead to the next interval.
    """
    token_ids = random.Random(0).choices(range(100, 100_000), k=OUTPUT_LENGTH + TIMED_STEP_COUNT)

    def propose_draft(request_id, output_length):
        if output_length % MEASUREMENT_INTERVAL_TOKENS < TIMED_STEP_COUNT:
            return []
        tokens_to_next_interval = -output_length % MEASUREMENT_INTERVAL_TOKENS
        return token_ids[output_length : output_length + min(MAX_DRAFT_TOKENS, tokens_to_next_interval - 1)]

    prefill_size = REQUEST_COUNT * PROMPT_LENGTH
    config = replace(
        harness.scheduler_config, window=window, max_concurrent_batches=1, chunked_prefill_size=prefill_size
    )
    engine = EmbeddedEngine(harness.runner, config, harness.processor, ScriptedProposerRegistry(propose_draft))
    harness.runner.target_token_ids = dict.fromkeys(range(REQUEST_COUNT), token_ids)
    for request_id in range(REQUEST_COUNT):
        prompt_token_ids = tuple(token_ids[request_id : request_id + PROMPT_LENGTH])
        request = GenerationRequest(prompt_token_ids, SamplingParams(len(token_ids)), draft_text_layers=())
        engine.add_request(request_id, request)
    return list(_iter_growth_points(engine))


def _iter_growth_points(engine):
    """Run `engine` until it is idle, and yield a point of the curve at the end of each interval's timed steps."""
    step_durations_seconds = []
    output_length = 0
    while not engine.is_idle:
        start_time = time.perf_counter()
        update = engine.run_step()
        step_durations_seconds.append(time.perf_counter() - start_time)
        output_length += len(update.events[0][1].token_ids)
        if output_length % MEASUREMENT_INTERVAL_TOKENS == TIMED_STEP_COUNT - 1:
            step_seconds = median(step_durations_seconds[-TIMED_STEP_COUNT // 2 :])
            yield [output_length, update.stats.kv_token_count // REQUEST_COUNT, round(step_seconds, 6)]
