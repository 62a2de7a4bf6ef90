"""The online fit of decode step durations."""

import random

import pytest

from longread_backends.spec_decode.cost_model import StepCostModel


def simulate_duration_ms(coefficients, active_expert_ratio, request_count, draft_token_count):
    step_ms, request_ms, token_ms, all_experts_ms = coefficients
    read_expert_ratio = 1 - (1 - active_expert_ratio) ** (request_count + draft_token_count)
    return step_ms + request_ms * request_count + token_ms * draft_token_count + all_experts_ms * read_expert_ratio


@pytest.mark.parametrize(
    ("coefficients", "active_expert_ratio"),
    [((10, 0.1, 0.01, 0), 1), ((10, 3, 0.5, 0), 1), ((0.5, 1, 1, 0), 1), ((40, 2, 2, 270), 0.1)],
)
@pytest.mark.parametrize("request_count", [1, 8, 256])
def test_draft_costs_are_fitted_from_step_durations(coefficients, active_expert_ratio, request_count):
    def get_duration_ms(draft_token_count):
        return simulate_duration_ms(coefficients, active_expert_ratio, request_count, draft_token_count)

    cost_model = StepCostModel(active_expert_ratio)
    rng = random.Random(0)
    for step_index in range(400):
        draft_token_count = rng.randint(0, 20 * request_count)
        noise_factor = 500 if step_index == 20 else rng.uniform(0.98, 1.02)  # One step compiles a kernel.
        duration_seconds = get_duration_ms(draft_token_count) * noise_factor / 1000
        cost_model.record_step(request_count, draft_token_count, duration_seconds)
    for draft_length in (2, 16):
        expected_cost = get_duration_ms(request_count * draft_length) / get_duration_ms(0)
        estimated_cost = cost_model.estimate_draft_costs(request_count)[draft_length]
        assert estimated_cost - 1 == pytest.approx(expected_cost - 1, rel=0.15, abs=0.002 * draft_length)
