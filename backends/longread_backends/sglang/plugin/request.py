"""A Longread request inside SGLang's scheduler."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.schedule_batch import FINISH_ABORT, FINISH_LENGTH, FINISH_MATCHED_TOKEN, Req
from sglang.srt.sampling.sampling_params import SamplingParams

from longread_backends.model_executor.request_state import RequestState
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationChunk
from longread_backends.sglang.payload import (
    TOKEN_METADATA_KEY,
    WORKER_FINGERPRINT_KEY,
    RequestPayload,
    StepMetadata,
    TokenMetadata,
    WorkerFingerprint,
)
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS
from longread_kernels.window import Window

# The fields of the tokenized request that are passed on to `Req`.
_FORWARDED_FIELDS = "stream", "priority", "cache_salt", "routed_dp_rank", "routing_key", "http_worker_ipc", "time_stats"


class RswaRequest(Req):
    """SGLang's `Req`, with a Longread payload, its KV reservation and its `request_state`.

    Under overlap scheduling `output_ids` is one step behind, so attention, bans and drafts all use `request_state`.
    That exists from admission until the KV is released. After a retraction it is rebuilt from `output_ids`.
    """

    to_finish: Any

    def __init__(
        self, recv_req: Any, payload: RequestPayload, worker_fingerprint: WorkerFingerprint, **req_kwargs: Any
    ) -> None:
        max_sequence_length = payload.prompt_length + payload.sampling_params.max_tokens
        max_new_tokens = max_sequence_length - len(recv_req.input_ids)
        req_kwargs |= {name: getattr(recv_req, name) for name in _FORWARDED_FIELDS}
        sampling_params = SamplingParams(max_new_tokens=max_new_tokens, temperature=0)
        sampling_params.normalize(None)
        super().__init__(
            recv_req.rid, "", recv_req.input_ids, sampling_params, extra_key=payload.compute_cache_key(), **req_kwargs
        )
        self.payload = payload
        self.window = Window(payload.prompt_length, payload.window)
        self.max_decode_row_count = 1 if payload.draft_text_layers is None else 1 + MAX_DRAFT_TOKENS
        self.max_slot_count = self.window.count_kv_tokens(max_sequence_length) + self.max_decode_row_count - 1
        self.evicted_slot_count = 0  # The first output positions, whose slots have been freed.
        self.runner_request_id = -1  # Its id in the runner and the proposer registry. Each admission assigns a new one.
        self.request_state: RequestState | None = None
        self.forward_pass_count = 0
        self.on_release: Callable[[], None] = lambda: None  # Called once its KV has been released.
        self.failure_reason: Any = None
        self._token_metadata: list[TokenMetadata] = []
        self.customized_info = {WORKER_FINGERPRINT_KEY: [worker_fingerprint], TOKEN_METADATA_KEY: self._token_metadata}

    @property
    def allocated_slot_count(self) -> int:
        """The KV slots that it holds; before admission, those of its cached prefix."""
        return int(self.kv.kv_allocated_len - self.evicted_slot_count if self.kv.holds_kv else self.prefix_len)

    def restore_output_token_ids(self) -> list[int]:
        """Return the output that SGLang has recorded, including earlier attempts, and drop token metadata beyond it.

        SGLang discards the last step of a request that it retracts.
        """
        del self._token_metadata[len(self.output_ids) :]
        return [*self.origin_input_ids[self.window.prefix_len :], *self.output_ids]

    def record_token_metadata(self, chunk: GenerationChunk, kv_usage: float) -> None:
        """Count one forward pass, and append a `TokenMetadata` for each token of `chunk` for SGLang to stream."""
        self.forward_pass_count += 1
        step = StepMetadata(chunk.draft_token_count, chunk.accepted_token_count, kv_usage, chunk.finish_info)
        last_index = len(chunk.token_ids) - 1
        for index, logprob in enumerate(chunk.logprobs):
            top_logprobs = chunk.top_logprobs[index] if chunk.top_logprobs else ()
            is_forced = index in chunk.forced_indices
            step_metadata = step if index == last_index else None
            self._token_metadata.append(TokenMetadata(logprob, is_forced, top_logprobs, step_metadata))

    def mark_failed(self, error: BackendError, status: HTTPStatus = HTTPStatus.INTERNAL_SERVER_ERROR) -> None:
        """Make the next `update_finish_state` abort the request with `error` and `status`."""
        self.failure_reason = FINISH_ABORT(str(error), status)
        self.skip_radix_cache_insert = True  # Its slots may never have been written.

    def next_output_finishes_by_length(self) -> bool:
        """Return whether the request has failed or finished for any reason, so that SGLang omits it from the next step.

        SGLang itself can predict only the length limit. Here every finish reason is known in time.
        """
        return bool(self.failure_reason or (self._token_metadata and self._token_metadata[-1].finish_info))

    def update_finish_state(self, new_accepted_len: int = 1) -> None:
        """Set `finished_reason` from a failure, an abort, or the finish info of the last token in `output_ids`."""
        if self.finished():
            return
        if abort_reason := self.failure_reason or self.to_finish:
            self.finished_reason = abort_reason
            self.to_finish = None
        elif finish_info := self._token_metadata[len(self.output_ids) - 1].finish_info:
            if finish_info.reason == "length":
                self.finished_reason = FINISH_LENGTH(len(self.output_ids))
            else:
                self.finished_reason = FINISH_MATCHED_TOKEN(self.output_ids[-1])

    def _compute_max_prefix_len(self, input_len: int) -> int:
        """Limit a radix cache match to the prompt.

        Another request's prompt may continue with this one's output tokens, but its KV was computed without a window.
        """
        return min(input_len - 1, self.window.prefix_len)
