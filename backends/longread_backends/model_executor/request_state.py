"""One request's progress across steps, in either engine. The engine allocates its KV slots. Does not import torch."""

import math
import operator
from collections.abc import Callable, Sequence

from longread_backends.model_executor.batch import ResampleCallback, SampledToken, ScheduledRequest
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import FinishInfo, GenerationChunk, GenerationRequest
from longread_backends.sampling.output_state import OutputState
from longread_backends.spec_decode.proposer_registry import DraftSources, ProposerRegistry
from longread_kernels.window import CausalQueryRange, Window


def check_request_length(prompt_length: int, max_tokens: int, max_model_len: int) -> None:
    """Raise BackendError unless `prompt_length` and `max_tokens` are positive and sum to at most `max_model_len`."""
    if prompt_length < 1 or max_tokens < 1 or prompt_length + max_tokens > max_model_len:
        raise BackendError(
            f"A prompt of {prompt_length} tokens and max_tokens={max_tokens} do not fit in {max_model_len} "
            "(max_model_len)."
        )


class RequestState:
    """Builds a request's entries for batches, and verifies its drafts against the tokens that the model samples."""

    def __init__(
        self,
        request_id: int,
        request: GenerationRequest,
        output_state: OutputState,
        window: Window,
        proposer_registry: ProposerRegistry,
    ) -> None:
        """Add a request that uses drafts to `proposer_registry`. The engine must remove it from there when it ends."""
        self.request_id = request_id
        self.output_state = output_state
        self.window = window
        self._proposer_registry = proposer_registry
        self.computed_token_count = 0  # Positions whose KV has been computed, including evicted ones.
        self.forward_pass_count = 0
        if request.draft_text_layers is not None:
            proposer_registry.add_request(
                request_id, DraftSources(request.draft_text_layers, request.predicted_token_ids, request.image_size)
            )

    @property
    def sequence_length(self) -> int:
        """The number of prompt and output tokens."""
        return self.window.prefix_len + len(self.output_state.token_ids)

    def schedule_prefill(self, query_range: CausalQueryRange) -> ScheduledRequest:
        """Return the batch entry for a chunk of the prompt or of replayed output. Only the last chunk samples."""
        sampled_row_count = 1 if query_range.stop == self.sequence_length else 0
        return ScheduledRequest(self.request_id, query_range, (), self.output_state.sampling_params, sampled_row_count)

    def schedule_decode(self, build_query_range: Callable[[int, int], CausalQueryRange]) -> ScheduledRequest:
        """Return the batch entry for the newest token and its draft, which is truncated to stay within `max_tokens`.

        `build_query_range(start, stop)` provides the KV slots for those positions.
        """
        sampling_params = self.output_state.sampling_params
        output_token_ids = self.output_state.token_ids
        max_draft_length = sampling_params.max_tokens - len(output_token_ids) - 1
        token_ids = output_token_ids[-1], *self._proposer_registry.pop_draft(self.request_id)[:max_draft_length]
        query_range = build_query_range(self.computed_token_count, self.computed_token_count + len(token_ids))
        return ScheduledRequest(self.request_id, query_range, token_ids, sampling_params, len(token_ids))

    def commit_tokens(
        self,
        scheduled_request: ScheduledRequest,
        sampled_tokens: Sequence[SampledToken],
        resample_token: ResampleCallback,
        draft_costs: Sequence[float],
    ) -> GenerationChunk | None:
        """Append the accepted part of the draft and the model's next token, then request the next draft.

        Returns the appended tokens, or None for a prefill chunk other than the last. `draft_costs` has the relative
        duration of a step for each length of the next draft.
        """
        if not sampled_tokens:
            self.computed_token_count = scheduled_request.query_range.stop
            return None
        appended_tokens, forced_indices = self._append_tokens(scheduled_request, sampled_tokens, resample_token)
        self.computed_token_count = self.sequence_length - 1
        self.forward_pass_count += 1
        token_ids, logprobs, top_logprobs = zip(*appended_tokens, strict=True)
        finish_info = None
        if finish_reason := self.output_state.finish_reason:
            peak_kv_tokens = self.window.count_kv_tokens(self.sequence_length)
            repeated_token_count = self.output_state.repeated_token_count
            finish_info = FinishInfo(finish_reason, self.forward_pass_count, peak_kv_tokens, repeated_token_count)
        else:  # After a prefill, the proposer has seen none of the output, which may include replayed tokens.
            unseen_token_ids = token_ids if scheduled_request.token_ids else tuple(self.output_state.token_ids)
            self._proposer_registry.advance_request(self.request_id, unseen_token_ids, draft_costs)
        draft = scheduled_request.token_ids[1:]
        accepted_token_count = sum(map(operator.eq, token_ids, draft))
        top_logprobs = top_logprobs if any(top_logprobs) else ()
        return GenerationChunk(
            token_ids, logprobs, finish_info, forced_indices, top_logprobs, len(draft), accepted_token_count
        )

    def _append_tokens(
        self, scheduled: ScheduledRequest, sampled_tokens: Sequence[SampledToken], resample_token: ResampleCallback
    ) -> tuple[list[SampledToken], tuple[int, ...]]:
        """Append `sampled_tokens` through the first that differs from the draft or ends the output, applying bans.

        Returns the appended tokens, and the indices of those that replace a banned token.
        """
        appended_tokens = []
        forced_indices = []
        draft_token_ids = (*scheduled.token_ids[1:], None)
        for row_index, (token, draft_token_id) in enumerate(zip(sampled_tokens, draft_token_ids, strict=True)):
            if not math.isfinite(token.logprob):
                raise BackendError("The model's output is not a number; its weights are damaged or its dtype unsafe.")
            banned_token_ids = self.output_state.get_banned_token_ids()
            is_banned = token.token_id in banned_token_ids
            if is_banned:
                forced_indices.append(row_index)
            # Above temperature 0, a ban also changes which of the other tokens the same random draw selects.
            if is_banned or (banned_token_ids and scheduled.sampling_params.temperature):
                token = resample_token(row_index, banned_token_ids)._replace(top_logprobs=token.top_logprobs)
            appended_tokens.append(token)
            if self.output_state.append_token(token.token_id) or token.token_id != draft_token_id:
                break
        return appended_tokens, tuple(forced_indices)
