"""The no-repeat n-gram rule, and its exception for repetition in the text layer."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.unlimited_ocr.generation_unlimited_ocr import (
    UnlimitedOcrSlidingWindowNoRepeatNgramLogitsProcessor,
)

from bench import recordings
from bench.teacher_forcing import TeacherForcingRunner
from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.text_lines import TextLine, TextSpan
from longread_backends.protocol.generation import GenerationRequest, NoRepeatNgramParams, SamplingParams
from longread_backends.sampling.output_state import OutputState
from longread_backends.spec_decode.proposer_registry import LocalProposerRegistry
from longread_kernels.cpu import CpuOperators
from tests.support import needs_recordings
from tests.support.engines import DEFAULT_SCHEDULER_CONFIG, EngineHarness, collect_token_ids

TOKEN_ID_LISTS = st.lists(st.integers(20, 22), min_size=1, max_size=40)
CELLS = ["Bolt", "12", "3.50"]


@pytest.fixture(params=["tiny", pytest.param("released", marks=needs_recordings)])
def processor(request, unlimited_processor):
    return unlimited_processor if request.param == "tiny" else recordings.load_released_processor()


def format_table(row_count, cells=CELLS):
    """Return the Unlimited-OCR output for a table of `row_count` identical rows."""
    row = "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"
    return f"<|det|>table [100, 100, 900, 900]<|/det|><table>{row * row_count}</table>"


def build_reference_text(row_count, cells=CELLS):
    """Return the text layer's text for the same table, drawn column by column."""
    return "\n".join(cell for cell in cells for _ in range(row_count))


def truncate_at_first_ban(processor, text, *reference_texts):
    """Return the prefix of `text` before its first banned token."""
    ngram_params = replace(processor.get_no_repeat_ngram_params(page_count=2), reference_texts=reference_texts)
    request = GenerationRequest((0,), SamplingParams(9999, no_repeat_ngram=ngram_params))
    state = OutputState(processor.tokenizer, processor.markup, request)
    for token_id in processor.tokenizer.encode(text, add_special_tokens=False).ids:
        if token_id in state.get_banned_token_ids():
            break
        state.append_token(token_id)
    return processor.tokenizer.decode(state.token_ids, skip_special_tokens=False)


@given(TOKEN_ID_LISTS, TOKEN_ID_LISTS, st.integers(1, 5), st.integers(1, 20))
def test_banned_tokens_match_transformers(
    unlimited_processor, prompt_token_ids, output_token_ids, ngram_size, window_size
):
    sampling_params = SamplingParams(99, no_repeat_ngram=NoRepeatNgramParams(ngram_size, window_size))
    request = GenerationRequest(tuple(prompt_token_ids), sampling_params)
    state = OutputState(unlimited_processor.tokenizer, unlimited_processor.markup, request)
    reference_processor = UnlimitedOcrSlidingWindowNoRepeatNgramLogitsProcessor(ngram_size, window_size)
    for token_id in output_token_ids:
        scores = reference_processor(torch.tensor([prompt_token_ids + state.token_ids]), torch.zeros(1, 30))
        assert state.get_banned_token_ids() == set(scores[0].isinf().nonzero()[:, 0].tolist())
        state.append_token(token_id)


@pytest.mark.parametrize("cells", [CELLS, ["螺栓", "十二"], ["", "—", ""]])
def test_identical_rows_are_banned_unless_reference_text_contains_them(processor, cells):
    table = format_table(40, cells)
    assert truncate_at_first_ban(processor, table).count("</tr>") < 10
    assert truncate_at_first_ban(processor, table, build_reference_text(40, cells)) == table


def test_rows_beyond_reference_row_count_are_banned(processor):
    table = format_table(60)
    reference_texts = build_reference_text(40), build_reference_text(30)
    assert truncate_at_first_ban(processor, table, *reference_texts).count("</tr>") in (40, 41)
    assert truncate_at_first_ban(processor, table, "Nothing of the kind").count("</tr>") < 10


@pytest.mark.parametrize("loop", [" .", "<td></td>", r" \quad", "的", "0,", " and so on"])
def test_loop_after_reference_words_is_banned_before_repetition_detector_triggers(processor, loop):
    reference_text = "The effect is real, at p < 0.05 in all of the trials."
    output = f"<|det|>text [1, 2, 3, 4]<|/det|>{reference_text}{loop * 400}"
    allowed_text = truncate_at_first_ban(processor, output, reference_text)
    assert len(processor.tokenizer.encode(allowed_text).ids) < 300


def test_running_header_in_reference_texts_may_repeat_on_each_page(processor):
    header = "The Annual Report of the Society for the Study of Long and Tiresome Running Headers, Volume 7"
    output = f"<PAGE><|det|>header [100, 40, 900, 60]<|/det|>{header}\n" * 5
    assert truncate_at_first_ban(processor, output).count("<PAGE>") == 2
    assert truncate_at_first_ban(processor, output, *[header] * 5) == output


@pytest.mark.parametrize("is_text_layer_trusted", [True, False])
def test_engine_keeps_identical_rows_with_trusted_text_layer_and_otherwise_reports_forced_tokens(
    tiny_unlimited_checkpoint, is_text_layer_trusted
):
    harness = EngineHarness(tiny_unlimited_checkpoint, CpuOperators(torch.float32, 2))
    processor = harness.processor
    runner = TeacherForcingRunner(harness.model, harness.ops, DEFAULT_SCHEDULER_CONFIG)
    target_token_ids = [*processor.tokenizer.encode(format_table(40)).ids, *processor.stop_token_ids]
    runner.target_token_ids[0] = target_token_ids
    positions = [(cell, 0.2 + 0.2 * column, 0.11 + row / 52) for column, cell in enumerate(CELLS) for row in range(40)]
    text_layer = tuple(TextLine((TextSpan(cell),), BoundingBox(x, y, x + 0.1, y + 0.01)) for cell, x, y in positions)
    reference_texts = (build_reference_text(40),) if is_text_layer_trusted else ()
    ngram_params = replace(processor.get_no_repeat_ngram_params(page_count=1), reference_texts=reference_texts)
    sampling_params = SamplingParams(5000, stop_token_ids=processor.stop_token_ids, no_repeat_ngram=ngram_params)
    proposers = LocalProposerRegistry(processor.tokenizer, processor.markup)
    engine = EmbeddedEngine(runner, DEFAULT_SCHEDULER_CONFIG, processor, proposers)
    engine.add_request(0, GenerationRequest((0,), sampling_params, draft_text_layers=(text_layer,)))
    chunks = []
    while not engine.is_idle:
        chunks += (chunk for _, chunk in engine.run_step().events)
    assert (collect_token_ids(chunks) == target_token_ids) == is_text_layer_trusted
    assert any(chunk.forced_indices for chunk in chunks) == (not is_text_layer_trusted)
