"""Temperature and top-p sampling."""

import pytest
import torch

from longread_backends.model_executor.sampler import sample_tokens
from longread_backends.protocol.generation import SamplingParams

PROBABILITIES = [0.2, 0.5, 0.0, 0.3]
SAMPLE_COUNT = 4000


@pytest.mark.parametrize(
    ("sampling_kwargs", "expected_weights"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, [4, 25, 0, 9]),
        ({"temperature": 1, "top_p": 0.7}, [0, 5, 0, 3]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-60}, [0, 1, 0, 0]),
    ],
)
def test_token_frequencies_match_distribution(sampling_kwargs, expected_weights):
    logits = torch.tensor([PROBABILITIES] * SAMPLE_COUNT).log()
    token_ids = sample_tokens(logits, SamplingParams(1, seed=-3, **sampling_kwargs), first_position=0)
    frequencies = (token_ids.bincount(minlength=4) / SAMPLE_COUNT).tolist()
    assert frequencies == pytest.approx([weight / sum(expected_weights) for weight in expected_weights], abs=0.025)
