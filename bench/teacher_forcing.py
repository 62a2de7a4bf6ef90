"""Teacher forcing for the embedded engine: it runs every computation, but emits predetermined token ids."""

import time
from collections import deque
from dataclasses import dataclass, replace

from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.embedded.memory_sizing import allocate_kv_cache
from longread_backends.model_executor.batch import SampledToken
from longread_backends.model_executor.model_runner import ModelRunner


class TeacherForcedOutput:
    """Wraps a `StepOutput`, and replaces its sampled ids with those of `target_token_ids`, a dict by request id."""

    def __init__(self, output, target_token_ids):
        self.batch = output.batch
        self.resample_token = output.resample_token
        self._output = output
        self._target_token_ids = target_token_ids

    def wait_for_tokens(self):
        """Return each request's forced token ids, paired with the logprobs of the tokens that the model sampled."""
        return [
            [
                SampledToken(token_id, sampled.logprob)
                for sampled, token_id in zip(sampled_tokens, self._get_forced_token_ids(scheduled), strict=True)
            ]
            for scheduled, sampled_tokens in zip(self.batch, self._output.wait_for_tokens(), strict=True)
        ]

    def _get_forced_token_ids(self, scheduled):
        """Return a token id for each sampled row of `scheduled`, or 0 for a row past the end of its forced output."""
        row_count = scheduled.sampled_row_count
        output_index = scheduled.query_range.stop - row_count - scheduled.query_range.window.prefix_len + 1
        token_ids = self._target_token_ids[scheduled.request_id][output_index : output_index + row_count]
        return (token_ids + [0] * row_count)[:row_count]


class TeacherForcingRunner(ModelRunner):
    """A model runner with its own KV cache, whose output for each request is `target_token_ids[request_id]`."""

    def __init__(self, model, ops, scheduler_config):
        kv_cache = allocate_kv_cache(model.decoder, ops, scheduler_config)
        super().__init__(model, ops, kv_cache, scheduler_config.chunked_prefill_size)
        self.target_token_ids = {}

    def launch_batch(self, batch, prompt_chunks):
        return TeacherForcedOutput(super().launch_batch(batch, prompt_chunks), self.target_token_ids)


class ScriptedProposerRegistry:
    """A `ProposerRegistry` whose drafts come from `propose_draft(request_id, output_length)`."""

    def __init__(self, propose_draft):
        self._propose_draft = propose_draft
        self._output_lengths = {}

    def add_request(self, request_id, draft_sources):
        self._output_lengths[request_id] = 0

    def remove_request(self, request_id):
        self._output_lengths.pop(request_id, None)

    def advance_request(self, request_id, token_ids, draft_costs):
        if request_id in self._output_lengths:
            self._output_lengths[request_id] += len(token_ids)

    def pop_draft(self, request_id):
        if request_id not in self._output_lengths:
            return []
        return self._propose_draft(request_id, self._output_lengths[request_id])


@dataclass
class ReplayStats:
    """Totals over all requests of a replay, and its wall time."""

    page_count: int = 0
    token_count: int = 0
    forward_pass_count: int = 0
    duration_seconds: float = 0

    def __str__(self):
        return (
            f"{self.page_count} pages in {self.duration_seconds:.2f} s: "
            f"{self.page_count / self.duration_seconds:.3g} pages/s, "
            f"{self.token_count / self.duration_seconds:,.0f} tokens/s, "
            f"{self.token_count / self.forward_pass_count:.1f} tokens per forward pass"
        )


def replay_recordings(runner, scheduler_config, processor, proposer_registry, recordings, concurrency=1):
    """Replay `recordings` through a new engine, with at most `concurrency` requests in it, and return `ReplayStats`.

    `runner` is a `TeacherForcingRunner`. The time runs from preprocessed images to the last output token.
    """
    engine = EmbeddedEngine(runner, scheduler_config, processor, proposer_registry)
    runner.target_token_ids = {request_id: recording.token_ids for request_id, recording in enumerate(recordings)}
    pending_recordings = deque(enumerate(recordings))
    free_slot_count = concurrency
    stats = ReplayStats()
    start_time = time.perf_counter()
    while pending_recordings or not engine.is_idle:
        while pending_recordings and free_slot_count:
            request_id, recording = pending_recordings.popleft()
            engine.add_request(request_id, recording.request)
            free_slot_count -= 1
        for request_id, chunk in engine.run_step().events:
            if isinstance(chunk, Exception):
                raise chunk
            assert not chunk.forced_indices
            stats.token_count += len(chunk.token_ids)
            if chunk.finish_info:
                free_slot_count += 1
                stats.page_count += recordings[request_id].page_count
                stats.forward_pass_count += chunk.finish_info.forward_passes
    assert stats.token_count == sum(len(recording.token_ids) for recording in recordings)
    return replace(stats, duration_seconds=time.perf_counter() - start_time)
