"""The batch that a scheduler passes to the model runner, and the sampled tokens that it gets back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from longread_backends.protocol.generation import SamplingParams, TopLogprobs
from longread_kernels.window import CausalQueryRange


@dataclass(frozen=True)
class ScheduledRequest:
    """One request's rows in a batch: a prefill chunk, or for decoding its newest token followed by a draft."""

    request_id: int
    query_range: CausalQueryRange
    token_ids: tuple[int, ...]  # Empty for a prefill chunk, whose embeddings the runner computes.
    sampling_params: SamplingParams
    sampled_row_count: int  # A token is sampled for each of this many last rows.


class SampledToken(NamedTuple):
    """A token and its log probability under the model, before temperature and bans."""

    token_id: int
    logprob: float
    top_logprobs: TopLogprobs = ()


type ScheduleBatch = tuple[ScheduledRequest, ...]  # Decoding requests come before prefill chunks.
# Samples one row of a ScheduledRequest again, given its index among the sampled rows and the banned token ids.
type ResampleCallback = Callable[[int, frozenset[int]], SampledToken]
