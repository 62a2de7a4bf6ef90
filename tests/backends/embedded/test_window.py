"""The slots of the real KV cache that a long output uses under R-SWA."""

import random

import pytest
import torch

from bench.teacher_forcing import ScriptedProposerRegistry, TeacherForcingRunner
from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.embedded.kv_blocks import KV_BLOCK_SIZE
from longread_backends.embedded.scheduler import SchedulerConfig
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_kernels.cpu import CpuOperators
from tests.support import parity
from tests.support.drafts import DRAFT_KINDS, build_random_draft
from tests.support.engines import EngineHarness

OUTPUT_LENGTH = 10_000
WINDOW_SIZE = 128
# The KV cache is large enough to hold the whole output without eviction.
SCHEDULER_CONFIG = SchedulerConfig(
    kv_block_count=2000, max_running_requests=1, chunked_prefill_size=200, max_model_len=32768, window=WINDOW_SIZE
)


@pytest.mark.parametrize("draft_kinds", [["right"], DRAFT_KINDS])
def test_kv_usage_stays_at_prompt_plus_window_for_ten_thousand_tokens(tiny_unlimited_checkpoint, draft_kinds):
    harness = EngineHarness(tiny_unlimited_checkpoint, CpuOperators(torch.float32, 2))
    rng = random.Random(0)
    runner = TeacherForcingRunner(harness.model, harness.ops, SCHEDULER_CONFIG)
    expected_token_ids = runner.target_token_ids[0] = rng.choices(range(10, 100), k=OUTPUT_LENGTH)
    for keys, _ in runner.kv_cache.layers:
        keys.fill_(torch.nan)

    def propose_draft(_, output_length):
        next_token_ids = expected_token_ids[output_length : output_length + 31]
        return build_random_draft(rng, rng.choice(draft_kinds), next_token_ids, 256)

    engine = EmbeddedEngine(runner, SCHEDULER_CONFIG, harness.processor, ScriptedProposerRegistry(propose_draft))
    images = harness.processor.image_processor.preprocess_image(parity.create_noise_image((300, 400)))
    prompt = harness.processor.build_ocr_prompt(images)
    prompt_padding = -len(prompt) % KV_BLOCK_SIZE
    engine.add_request(0, GenerationRequest(prompt, SamplingParams(OUTPUT_LENGTH), images, draft_text_layers=()))
    token_ids = []
    finish_info = None
    while not finish_info:
        update = engine.run_step()
        for _, chunk in update.events:
            token_ids += chunk.token_ids
            finish_info = chunk.finish_info
            unused_slot_count = update.stats.kv_token_count - len(prompt) - min(WINDOW_SIZE, len(token_ids))
            max_output_padding = KV_BLOCK_SIZE if len(token_ids) > WINDOW_SIZE else KV_BLOCK_SIZE - 1
            assert finish_info or 0 <= unused_slot_count - prompt_padding <= max_output_padding
    peak_kv_tokens = len(prompt) + WINDOW_SIZE
    assert token_ids == expected_token_ids
    assert (finish_info.peak_kv_tokens, update.stats.kv_token_count) == (peak_kv_tokens, 0)
    for keys, _ in runner.kv_cache.layers:  # A draft also writes slots, and the window's ends are not block-aligned.
        assert peak_kv_tokens <= keys[:, 0, 0].isfinite().sum() <= peak_kv_tokens + 31 + 2 * KV_BLOCK_SIZE
