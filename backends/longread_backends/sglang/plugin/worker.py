"""Execution of the batches that SGLang schedules. It is a speculative worker, since a step can add many tokens."""

import itertools
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.managers.overlap_utils import FutureMap
from sglang.srt.managers.utils import GenerationBatchResult
from sglang.srt.model_executor.model_runner import SamplingPrewarmResult
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from sglang.srt.speculative.spec_info import SpecInput, SpecInputType
from sglang.srt.speculative.spec_registry import CustomSpecAlgo

from longread_backends.model_executor.batch import ResampleCallback, SampledToken, ScheduledRequest
from longread_backends.model_executor.batch_executor import BatchExecutor
from longread_backends.model_executor.loading import create_proposer_registry
from longread_backends.model_executor.request_state import RequestState
from longread_backends.model_executor.step_output import StepOutput
from longread_backends.model_executor.warm_up import warm_up_kernels
from longread_backends.protocol.errors import BackendError
from longread_backends.sampling.output_state import OutputState
from longread_backends.sglang.plugin.attention import RswaAttentionBackend
from longread_backends.sglang.plugin.models.adapter import LongreadForCausalLM
from longread_backends.sglang.plugin.request import RswaRequest
from longread_backends.spec_decode.cost_model import StepCostModel

_PADDING_TOKEN_ID = 0


class RswaSpecAlgorithm(CustomSpecAlgo):
    """Adds two methods that SGLang's scheduler calls on every algorithm, but that `CustomSpecAlgo` lacks."""

    def carries_draft_hidden_states(self) -> bool:
        return False

    def create_future_map(self, device: str, *args: Any, **kwargs: Any) -> Any:
        return FutureMap(device, self, *args, **kwargs)


class RswaSpecWorker(BaseSpecWorker):
    """Runs SGLang's batches with Longread's model runner, sampler and draft proposers. It has no draft model."""

    def __init__(self, target_worker: Any, **_: object) -> None:
        super().__init__()
        self._target_worker = target_worker
        self._draft_worker = None
        model: LongreadForCausalLM = target_worker.model_runner.model
        self._processor = model.processor
        self._cost_model = StepCostModel(model.multimodal_model.decoder.config.active_expert_ratio)
        self._proposer_registry = create_proposer_registry(
            model.checkpoint, model.processor, model.ops, get_parallel().dp_size
        )
        self._request_ids = itertools.count()
        self._running_requests: dict[int, RswaRequest] = {}
        self._committed_token_ids: dict[RswaRequest, tuple[int, ...]] = {}  # Not yet returned to SGLang.
        self._decode_batch_size = 1  # Requests in the last decode step.
        self._kv_usage = 0.0

    def init_attention_backends(self) -> None:
        """Connect to the target worker's `RswaAttentionBackend`, and on CUDA warm up the kernels."""
        self._attention_backend: RswaAttentionBackend = self.target_worker.model_runner.attn_backend
        runner = self._attention_backend.runner
        self._executor = BatchExecutor(runner, self._cost_model, self._commit_tokens, self._fail_request)
        if self.target_worker.model_runner.device == "cuda":
            warm_up_kernels(runner, self._processor)

    def prewarm_sampling(self) -> Any:
        """Return an empty result, since SGLang's sampler is not used."""
        return SamplingPrewarmResult()

    @torch.inference_mode()
    def forward_batch_generation(self, batch: Any, **_: object) -> Any:
        """Launch SGLang's `batch`, and return its `GenerationBatchResult`.

        Under overlap scheduling, the result is filled in later by `delay_sample_func`, which SGLang calls after it has
        streamed the previous step's tokens.
        """
        start_time = time.perf_counter()
        requests = [*batch.reqs]
        is_decode = batch.forward_mode.is_decode()
        allocator = batch.token_to_kv_pool_allocator
        self._kv_usage = 1 - (allocator.available_size() + batch.tree_cache.evictable_size()) / allocator.size
        scheduled_requests = map(self._schedule_decode if is_decode else self._schedule_prefill, requests)
        output = self._executor.launch_batch(tuple(filter(None, scheduled_requests)))
        result = GenerationBatchResult(next_draft_input=SpecInput(SpecInputType.NGRAM_VERIFY))
        finalize_result = partial(self._finalize_result, result, requests, output, start_time if is_decode else None)
        if not batch.enable_overlap:
            return finalize_result()
        result.delay_sample_func = finalize_result
        return result

    def _schedule_prefill(self, req: RswaRequest) -> ScheduledRequest | None:
        """Return the batch entry for the next chunk of `req`, admitting it if it is new. Return None if it failed."""
        if req.runner_request_id not in self._running_requests:
            self._admit_request(req)
        if not req.request_state:
            return None
        query_range = self._attention_backend.build_query_range(req, req.prefix_len, req.extend_end)
        return req.request_state.schedule_prefill(query_range)

    def _schedule_decode(self, req: RswaRequest) -> ScheduledRequest:
        assert req.request_state
        return req.request_state.schedule_decode(partial(self._attention_backend.build_query_range, req))

    def _admit_request(self, req: RswaRequest) -> None:
        """Give `req` a new id and a `request_state`, into which any output that it already has is replayed."""
        request_id = req.runner_request_id = next(self._request_ids)
        self._running_requests[request_id] = req
        req.on_release = partial(self._release_request, request_id)
        with self._executor.fail_requests_on_error(request_id):
            request = req.payload.to_request(req.origin_input_ids)
            output_token_ids = req.restore_output_token_ids()
            output_state = OutputState(self._processor.tokenizer, self._processor.markup, request)
            output_state.replay_tokens(output_token_ids)
            self._attention_backend.runner.add_request(request_id, request, output_token_ids)
            req.request_state = RequestState(request_id, request, output_state, req.window, self._proposer_registry)
            req.request_state.computed_token_count = req.prefix_len
            req.request_state.forward_pass_count = req.forward_pass_count

    def _release_request(self, request_id: int) -> None:
        """Drop this worker's state for a request whose KV was released, because it ended or was retracted."""
        req = self._running_requests.pop(request_id)
        req.request_state = None
        self._attention_backend.runner.remove_request(request_id)
        self._proposer_registry.remove_request(request_id)

    def _commit_tokens(
        self, scheduled: ScheduledRequest, sampled_tokens: Sequence[SampledToken], resample_token: ResampleCallback
    ) -> None:
        """Apply `sampled_tokens` to the request, and store the tokens that it keeps for `_finalize_result`."""
        req = self._running_requests.get(scheduled.request_id)  # It may have been aborted while the step ran.
        draft_costs = self._cost_model.estimate_draft_costs(self._decode_batch_size)
        if not (req and req.request_state):
            return
        if chunk := req.request_state.commit_tokens(scheduled, sampled_tokens, resample_token, draft_costs):
            req.record_token_metadata(chunk, self._kv_usage)
            self._committed_token_ids[req] = chunk.token_ids

    def _fail_request(self, request_id: int, error: BackendError) -> None:
        if req := self._running_requests.get(request_id):
            req.mark_failed(error)
            req.request_state = None

    @torch.inference_mode()
    def _finalize_result(
        self, result: Any, requests: Sequence[RswaRequest], output: StepOutput | None, start_time: float | None
    ) -> Any:
        """Commit `output`, and return `result` with each request's new tokens, padded to one length and flattened.

        SGLang expects a token for every request, and ignores the padding token of one that has failed, was removed or
        is still prefilling. `start_time` is None for a prefill batch.
        """
        if start_time is not None:
            self._decode_batch_size = len(requests)
        if output:
            self._executor.commit_output(output, start_time)
        token_rows = [self._committed_token_ids.pop(req, (_PADDING_TOKEN_ID,)) for req in requests]
        result.speculative_num_draft_tokens = stride = max(map(len, token_rows))
        padded_rows = [(*token_ids, *[_PADDING_TOKEN_ID] * (stride - len(token_ids))) for token_ids in token_rows]
        result.next_token_ids = torch.tensor(padded_rows).flatten()
        result.accept_lens = torch.tensor([*map(len, token_rows)])
        return result
