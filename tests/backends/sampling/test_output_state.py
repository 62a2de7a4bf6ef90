"""Stop conditions, token bans and repetition detection."""

import random

import pytest

from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_backends.sampling.output_state import OutputState
from tests.support.headers import BLOCK_HEADER_TEMPLATES

SENTENCE = "Payment is due within thirty days."
LOCATION_TAGS = "<loc_1><loc_2><loc_3><loc_4>"


def format_block(index, text):
    """Return a DocTags text block whose box varies with `index`."""
    return f"<text><loc_{index % 7}><loc_{index * 13 % 500}><loc_400><loc_{index * 17 % 500}>{text}</text>\n"


@pytest.fixture(scope="module")
def simulate_output(granite_processor):
    """A function that feeds text to an `OutputState` until it finishes.

    It returns the finish reason, the token count, and the text without the repeated tokens.
    """
    tokenizer = granite_processor.tokenizer

    def feed_text(text, **sampling_overrides):
        request = GenerationRequest((1,), SamplingParams(**{"max_tokens": 9000} | sampling_overrides))
        state = OutputState(tokenizer, granite_processor.markup, request)
        for token_id in tokenizer.encode(text, add_special_tokens=False).ids:
            if state.append_token(token_id):
                break
        retained_token_ids = state.token_ids[: len(state.token_ids) - state.repeated_token_count]
        return state.finish_reason, len(state.token_ids), tokenizer.decode(retained_token_ids, False)

    return feed_text


@pytest.mark.parametrize(
    ("loop", "token_limit"),
    [
        ("的" * 3000, 600),
        (" ." * 3000, 600),
        (" and so on" * 1000, 600),
        ("1" * 9000, 600),
        ("".join(format_block(n, SENTENCE) for n in range(200)), 1800),
        ("".join(format_block(n, SENTENCE * (1 + n % 5)) for n in range(200)), 2200),
        ("<otsl>" + "<fcel>#" * 3000, 600),
        ("<otsl>" + "<fcel>a<ecel><fcel>b<nl>" * 1000, 700),
        ("<otsl>" + ("<fcel>Standard widget, blue" * 18 + "<nl>") * 90, 4200),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_repetition_loop_is_detected_early_and_repeated_tokens_are_trimmed(simulate_output, loop, token_limit):
    prefix = format_block(0, "A true start.")
    reason, token_count, retained_text = simulate_output(prefix + loop)
    assert reason == "loop"
    assert token_count < token_limit
    assert retained_text.startswith(prefix)
    assert len(retained_text) < 1000


@pytest.mark.parametrize(
    ("loop", "token_limit"),
    [
        ("".join(f" ({n})" for n in range(1, 900)), 600),
        ("".join(f" {n}," for n in range(1990, 3000)), 600),
        ("".join(format_block(n, f"Item {n}") for n in range(200)), 1800),
    ],
    ids=["brackets", "years", "blocks"],
)
def test_counting_loop_is_detected_early_and_no_number_is_trimmed(simulate_output, loop, token_limit):
    reason, token_count, retained_text = simulate_output(loop)
    assert reason == "loop"
    assert token_count < token_limit
    assert retained_text.count(" ") > 60


@pytest.mark.parametrize(
    "text",
    [
        f"<otsl>{LOCATION_TAGS}" + ("<fcel>Standard widget, blue" * 10 + "<nl>") * 40,
        f"<otsl>{LOCATION_TAGS}" + "".join(f"<fcel>{n}" + "<ecel>" * 12 + "<nl>" for n in range(1, 70)),
        f"<otsl>{LOCATION_TAGS}" + "".join(f"<fcel>{n}<nl>" for n in random.Random(0).choices(range(10), k=1500)),
        "".join(format_block(n, "Signature: ________") for n in range(40)),
        "".join(format_block(n, f"Chapter {n}" + " ." * 70 + f" {n * n}") for n in range(30)),
        "".join(f"<text><loc_9><loc_{4 * n}><loc_90><loc_{4 * n + 4}>{n}. A B C D</text>\n" for n in range(1, 120)),
    ],
    ids=["equal rows", "numbered empty rows", "digits", "equal lines", "dot leaders", "multiple choice form"],
)
def test_legitimate_repetition_is_not_a_loop(simulate_output, text):
    reason, _, retained_text = simulate_output(text)
    assert (reason, retained_text) == (None, text)


@pytest.mark.parametrize(
    ("sampling_overrides", "expected_reason", "expected_text"),
    [
        ({"stop_strings": ("never", "due wi")}, "stop", "Payment is due within"),
        ({"stop_strings": ("龘",)}, "stop", SENTENCE + "龘"),
        ({"max_tokens": 2}, "length", "Payment is"),
    ],
)
def test_output_ends_at_first_stop_string_or_max_tokens(
    simulate_output, sampling_overrides, expected_reason, expected_text
):
    reason, _, retained_text = simulate_output(SENTENCE + "龘 more", **sampling_overrides)
    assert (reason, retained_text) == (expected_reason, expected_text)


@pytest.mark.parametrize(
    ("text", "allow_leading_figure", "expected_banned_tokens"),
    [
        ("<doctag>", True, {"\n", "</doctag>"}),
        ("<doctag>", False, {"\n", "</doctag>", "<picture>", "<chart>"}),
        (f"<doctag><otsl>{LOCATION_TAGS}", True, {"</otsl>", "<caption>"}),
        (f"<doctag><otsl>{LOCATION_TAGS}<fcel>a<nl>", True, set()),
        (f"<doctag><picture>{LOCATION_TAGS}", True, set()),
    ],
)
def test_token_bans_prevent_empty_output_and_empty_table(
    granite_processor, text, allow_leading_figure, expected_banned_tokens
):
    sampling_params = SamplingParams(
        99, token_bans=granite_processor.get_token_bans(allow_leading_figure=allow_leading_figure)
    )
    state = OutputState(granite_processor.tokenizer, granite_processor.markup, GenerationRequest((1,), sampling_params))
    state.replay_tokens(granite_processor.tokenizer.encode(text).ids)
    banned_tokens = {granite_processor.tokenizer.decode([token_id], False) for token_id in state.get_banned_token_ids()}
    assert banned_tokens == expected_banned_tokens


@pytest.mark.parametrize("header_template", BLOCK_HEADER_TEMPLATES)
def test_loop_with_moving_boxes_is_detected_in_every_header_format(unlimited_processor, header_template):
    tops = random.Random(0).choices(range(10, 30), k=200)
    text = "".join(f"{header_template.format(label='sub-title', top=top)}The same sentence.\n" for top in tops)
    request = GenerationRequest((0,), SamplingParams(max_tokens=10**6))
    state = OutputState(unlimited_processor.tokenizer, unlimited_processor.markup, request)
    finish_reasons = map(state.append_token, unlimited_processor.tokenizer.encode(text).ids)
    assert next(filter(None, finish_reasons), None) == "loop"
