"""The tokens that one batch samples. They are computed on the device, and reach the host in one synchronization."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from longread_backends.model_executor.batch import SampledToken, ScheduleBatch, ScheduledRequest
from longread_backends.model_executor.sampler import sample_tokens
from longread_backends.models.network import Decoder
from longread_kernels.operators import Operators
from longread_kernels.transfer import copy_to_device

_MAX_LOGIT_ROWS = 512  # Per call to `compute_logits`.


class StepOutput:
    """A launched batch. Construction queues its sampling on the device, and `wait_for_tokens` returns the result."""

    def __init__(self, decoder: Decoder, ops: Operators, batch: ScheduleBatch, hidden_states: Tensor) -> None:
        """`hidden_states` is [rows, hidden_size], and has only the sampled rows of each request in `batch`."""
        self.batch = batch
        self._decoder = decoder
        self._ops = ops
        self._hidden_states = hidden_states
        self._row_offsets = list(accumulate((scheduled.sampled_row_count for scheduled in batch), initial=0))
        is_cuda = ops.device.type == "cuda"
        token_ids, logprobs = zip(*self._sample_batch(), strict=True)
        self._host_tensors = [torch.cat(parts).to("cpu", non_blocking=is_cuda) for parts in (token_ids, logprobs)]
        self._copy_done_event = torch.cuda.current_stream().record_event() if is_cuda else None

    def wait_for_tokens(self) -> list[list[SampledToken]]:
        """Wait for the device, and return for each request of `batch` the token of each of its sampled rows."""
        if self._copy_done_event:
            self._copy_done_event.synchronize()
        tokens = list(map(SampledToken, *(tensor.tolist() for tensor in self._host_tensors)))
        for scheduled, start in zip(self.batch, self._row_offsets, strict=False):
            if scheduled.sampling_params.top_logprobs and scheduled.sampled_row_count:
                rows = slice(start, start + scheduled.sampled_row_count)
                self._add_top_logprobs(tokens, rows, scheduled.sampling_params.top_logprobs)
        return [
            tokens[start : start + scheduled.sampled_row_count]
            for scheduled, start in zip(self.batch, self._row_offsets, strict=False)
        ]

    def resample_token(self, request_index: int, row_index: int, banned_token_ids: frozenset[int]) -> SampledToken:
        """Sample row `row_index` of `batch[request_index]` again, with `banned_token_ids` masked out.

        The logprob is that of the unmasked distribution. This synchronizes with the device, but is seldom needed.
        """
        scheduled = self.batch[request_index]
        batch_row = self._row_offsets[request_index] + row_index
        logits = self._decoder.compute_logits(self._hidden_states[batch_row : batch_row + 1])
        banned_indices = copy_to_device(np.array([*banned_token_ids]), self._ops.device)
        masked_logits = logits.index_fill(1, banned_indices, -torch.inf)
        if scheduled.sampling_params.temperature > 0:
            token_id = int(_sample_request_rows(masked_logits, scheduled, row_index))
        else:
            token_id = int(masked_logits.argmax())
        return SampledToken(token_id, float(logits.log_softmax(-1)[0, token_id]))

    def _add_top_logprobs(self, tokens: list[SampledToken], rows: slice, top_count: int) -> None:
        """Set `top_logprobs` on `tokens[rows]`. The LM head runs again, so that other batches need keep no logits."""
        top = self._decoder.compute_logits(self._hidden_states[rows]).log_softmax(-1).topk(top_count)
        logprobs, token_ids = (tensor.tolist() for tensor in top)
        top_logprobs = (tuple(zip(*row, strict=True)) for row in zip(token_ids, logprobs, strict=True))
        tokens[rows] = [token._replace(top_logprobs=next(top_logprobs)) for token in tokens[rows]]

    def _sample_batch(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the token ids and logprobs of consecutive groups of requests, each within _MAX_LOGIT_ROWS rows."""
        offsets = self._row_offsets
        start = 0
        for stop in range(1, len(offsets)):
            if stop == len(self.batch) or offsets[stop + 1] - offsets[start] > _MAX_LOGIT_ROWS:
                yield self._sample_requests(start, stop)
                start = stop

    def _sample_requests(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Return the token ids and logprobs, each [rows], for the sampled rows of `batch[start:stop]`."""
        offsets = self._row_offsets
        logits = self._decoder.compute_logits(self._hidden_states[offsets[start] : offsets[stop]])
        token_ids, logprobs = self._ops.sample_greedy(logits)
        for index in range(start, stop):
            scheduled = self.batch[index]
            if scheduled.sampling_params.temperature > 0 and scheduled.sampled_row_count:
                rows = slice(offsets[index] - offsets[start], offsets[index + 1] - offsets[start])
                token_ids[rows] = _sample_request_rows(logits[rows], scheduled, 0)
                logprobs[rows] = logits[rows].log_softmax(-1).gather(-1, token_ids[rows, None])[:, 0]
        return token_ids, logprobs


def _sample_request_rows(logits: Tensor, scheduled: ScheduledRequest, first_row_index: int) -> Tensor:
    """Sample at the request's temperature from `logits`, which are its sampled rows from `first_row_index` on."""
    first_position = scheduled.query_range.stop - scheduled.sampled_row_count + first_row_index
    return sample_tokens(logits, scheduled.sampling_params, first_position)
