"""The embedded engine's step loop: schedule a batch, launch it on the device, commit its sampled tokens."""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial

import torch

from longread_backends.embedded.messages import EngineUpdateMessage, RequestEvent
from longread_backends.embedded.prefix_cache import compute_prefix_key
from longread_backends.embedded.scheduler import Scheduler, SchedulerConfig
from longread_backends.model_executor.batch import ResampleCallback, SampledToken, ScheduledRequest
from longread_backends.model_executor.batch_executor import BatchExecutor
from longread_backends.model_executor.model_runner import ModelRunner
from longread_backends.model_executor.step_output import StepOutput
from longread_backends.models.processor import ModelProcessor
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationRequest
from longread_backends.sampling.output_state import OutputState
from longread_backends.spec_decode.cost_model import StepCostModel
from longread_backends.spec_decode.proposer_registry import ProposerRegistry


class EmbeddedEngine:
    """Connects a `Scheduler` to a `ModelRunner`. The caller drives it with `run_step`."""

    def __init__(
        self,
        runner: ModelRunner,
        scheduler_config: SchedulerConfig,
        processor: ModelProcessor,
        proposer_registry: ProposerRegistry,
    ) -> None:
        cost_model = StepCostModel(runner.decoder.config.active_expert_ratio)
        create_output_state = partial(OutputState, processor.tokenizer, processor.markup)
        self._runner = runner
        self._max_concurrent_batches = scheduler_config.max_concurrent_batches
        self._scheduler = Scheduler(scheduler_config, cost_model, proposer_registry, create_output_state)
        self._executor = BatchExecutor(runner, cost_model, self._commit_tokens, self._fail_request)
        self._pending_outputs: deque[StepOutput] = deque()  # Launched and not yet committed, oldest first.
        self._events: list[RequestEvent] = []

    @property
    def is_idle(self) -> bool:
        stats = self._scheduler.get_stats()
        return not (stats.running_request_count or stats.waiting_request_count or self._pending_outputs)

    def add_request(self, request_id: int, request: GenerationRequest) -> None:
        """Queue `request`. If it is invalid, the next `run_step` reports a BackendError event for `request_id`."""
        with self._executor.fail_requests_on_error(request_id):
            self._scheduler.add_request(request_id, request, compute_prefix_key(request, self._runner.image_token_id))
            self._runner.add_request(request_id, request)

    def remove_request(self, request_id: int) -> None:
        """Drop the request and free its KV blocks. An unknown `request_id` is ignored."""
        self._scheduler.remove_request(request_id)
        self._runner.remove_request(request_id)

    @torch.inference_mode()
    def run_step(self) -> EngineUpdateMessage:
        """Launch up to `max_concurrent_batches`, commit the oldest, and return all events since the last call."""
        start_time = time.perf_counter()
        while len(self._pending_outputs) < self._max_concurrent_batches and (batch := self._scheduler.schedule_batch()):
            if output := self._executor.launch_batch(batch):
                self._pending_outputs.append(output)
        if self._pending_outputs:
            is_decode_only = all(output.batch[-1].token_ids for output in self._pending_outputs)
            self._executor.commit_output(self._pending_outputs.popleft(), start_time if is_decode_only else None)
        events, self._events = self._events, []
        return EngineUpdateMessage(events, self._scheduler.get_stats())

    def _commit_tokens(
        self, scheduled: ScheduledRequest, sampled_tokens: Sequence[SampledToken], resample_token: ResampleCallback
    ) -> None:
        """Record the chunk that `sampled_tokens` produce as an event, and remove the request if it has finished."""
        if chunk := self._scheduler.commit_tokens(scheduled, sampled_tokens, resample_token):
            self._events.append((scheduled.request_id, chunk))
            if chunk.finish_info:
                self.remove_request(scheduled.request_id)

    def _fail_request(self, request_id: int, error: BackendError) -> None:
        self.remove_request(request_id)
        self._events.append((request_id, error))
