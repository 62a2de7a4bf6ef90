"""Drafting from a client's predicted output."""

import random

from hypothesis import given
from hypothesis import strategies as st

from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS
from longread_backends.spec_decode.predicted_output import PredictedOutputMatcher


def count_decode_steps(predicted_token_ids, output_token_ids):
    """Return the number of steps that generate `output_token_ids` after the first, if every draft is verified."""
    matcher = PredictedOutputMatcher(predicted_token_ids)
    generated_count = 1
    step_count = 0
    while generated_count < len(output_token_ids):
        token_history = "".join(map(chr, output_token_ids[:generated_count]))
        draft = [token_id for token_id, _ in matcher.propose_continuation(token_history)]
        pairs = zip(draft, output_token_ids[generated_count:], strict=False)
        mismatch_indices = (index for index, (draft_id, output_id) in enumerate(pairs) if draft_id != output_id)
        generated_count += 1 + next(mismatch_indices, len(draft))
        step_count += 1
    return step_count


@given(st.integers(0, 999), st.integers(0, 5))
def test_each_edit_of_prediction_adds_few_decode_steps(seed, edit_count):
    rng = random.Random(seed)
    output_token_ids = [rng.randrange(200) for _ in range(1000)]
    predicted_token_ids = [*output_token_ids]
    for index in rng.sample(range(1, 900), edit_count):
        predicted_token_ids[index : index + rng.choice([0, 1, 3])] = [999] * rng.choice([0, 1, 100])
    step_count = count_decode_steps(predicted_token_ids, output_token_ids)
    assert step_count <= 1000 / (MAX_DRAFT_TOKENS + 1) + 2 + 12 * edit_count


def test_nearly_identical_rows_are_matched_in_order():
    token_ids = [token_id for row in range(100, 150) for token_id in (*range(1, 20), row)]
    assert count_decode_steps(token_ids, token_ids) <= len(token_ids) / (MAX_DRAFT_TOKENS + 1) + 3
