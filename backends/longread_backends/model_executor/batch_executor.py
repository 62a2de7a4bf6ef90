"""Launch and commit batches, so that an error fails only the requests that it concerns."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from longread_backends.model_executor.batch import ResampleCallback, SampledToken, ScheduleBatch, ScheduledRequest
from longread_backends.model_executor.model_runner import ModelRunner
from longread_backends.model_executor.step_output import StepOutput
from longread_backends.protocol.errors import BackendError, format_redacted_traceback
from longread_backends.spec_decode.cost_model import StepCostModel


@dataclass(frozen=True)
class BatchExecutor:
    """Runs batches on `runner`, and reports each request's outcome to `on_sampled_tokens` or `on_error`."""

    runner: ModelRunner
    cost_model: StepCostModel
    on_sampled_tokens: Callable[[ScheduledRequest, Sequence[SampledToken], ResampleCallback], None]
    on_error: Callable[[int, BackendError], None]  # Takes the request id.

    def launch_batch(self, scheduled_batch: ScheduleBatch) -> StepOutput | None:
        """Embed the prefill chunks and queue the forward pass. Return None if no request could be launched.

        A request whose chunk cannot be embedded is failed and left out, and the others still run.
        """
        prompt_chunks = {}
        for scheduled in scheduled_batch:
            if not scheduled.token_ids:
                with self.fail_requests_on_error(scheduled.request_id):
                    prompt_chunks[scheduled.request_id] = self.runner.embed_prompt_chunk(scheduled)
        batch = tuple(
            scheduled for scheduled in scheduled_batch if scheduled.token_ids or scheduled.request_id in prompt_chunks
        )
        if batch:
            with self.fail_requests_on_error(*(scheduled.request_id for scheduled in batch)):
                return self.runner.launch_batch(batch, list(prompt_chunks.values()))
        return None

    def commit_output(self, output: StepOutput, start_time: float | None) -> None:
        """Wait for `output`, pass each request's tokens to `on_sampled_tokens`, and record the step in `cost_model`.

        `start_time` is the `perf_counter` at the step's start. Pass None to skip the recording, as after a prefill.
        """
        with self.fail_requests_on_error(*(scheduled.request_id for scheduled in output.batch)):
            tokens_by_request = output.wait_for_tokens()
            for index, (scheduled, sampled_tokens) in enumerate(zip(output.batch, tokens_by_request, strict=True)):
                with self.fail_requests_on_error(scheduled.request_id):
                    self.on_sampled_tokens(scheduled, sampled_tokens, partial(output.resample_token, index))
        if start_time is not None:
            draft_token_count = sum(len(scheduled.token_ids) - 1 for scheduled in output.batch)
            self.cost_model.record_step(len(output.batch), draft_token_count, time.perf_counter() - start_time)

    @contextmanager
    def fail_requests_on_error(self, *request_ids: int) -> Iterator[None]:
        """Suppress any exception in the block, and report it to `on_error` as a BackendError for each request id."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, BackendError):
                logging.getLogger(__name__).error(
                    "A step failed\n%s%s", format_redacted_traceback(error), _format_torch_message(error)
                )
                error = BackendError(f"The engine failed ({type(error).__name__}).")
            for request_id in request_ids:
                self.on_error(request_id, error)


def _format_torch_message(error: Exception) -> str:
    """Return ": <message>" for a RuntimeError, else "". PyTorch's messages describe tensors, never document text."""
    return f": {error}" if isinstance(error, RuntimeError) else ""
