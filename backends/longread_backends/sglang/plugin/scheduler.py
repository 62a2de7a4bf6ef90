"""SGLang's scheduler, with Longread's request type, admission rule and window eviction."""

from http import HTTPStatus
from typing import Any

import sglang
from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers.scheduler import Scheduler

from longread_backends.model_executor.request_state import check_request_length
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import PROBE_TOKEN_IDS, SamplingParams
from longread_backends.sglang.payload import RequestPayload, WorkerFingerprint
from longread_backends.sglang.plugin.admission import RswaPrefillAdder
from longread_backends.sglang.plugin.request import RswaRequest


class RswaScheduler(Scheduler):
    """Accepts only requests with a `RequestPayload`, and health checks."""

    def init_all_cuda_graphs(self) -> None:
        """Do nothing: `CudaGraphRunner` captures each graph on the first use of its shape."""

    def get_prefill_adder_class(self) -> type[RswaPrefillAdder]:
        return RswaPrefillAdder

    def handle_generate_request(self, recv_req: Any, **_: object) -> None:
        """Decode and validate the payload in `recv_req.extra_key`. Queue the request, or abort it with status 400."""
        model_fingerprint = self.tp_worker.model_runner.model.model_fingerprint
        is_health_check = recv_req.rid.startswith(HEALTH_CHECK_RID_PREFIX)
        if is_health_check:  # SGLang's own prompt for it may be an image token.
            del recv_req.input_ids[:]
            recv_req.input_ids.extend(PROBE_TOKEN_IDS)
        prompt_length = len(recv_req.input_ids or ())
        default_payload = RequestPayload(model_fingerprint, None, prompt_length, SamplingParams(max_tokens=1))
        try:
            payload = default_payload if is_health_check else RequestPayload.decode(recv_req.extra_key or "")
            req = self._create_rswa_request(recv_req, payload, model_fingerprint)
            self._validate_rswa_request(req)
        except BackendError as error:
            req = self._create_rswa_request(recv_req, default_payload, model_fingerprint)
            req.mark_failed(error, HTTPStatus.BAD_REQUEST)
            req.update_finish_state()
            self.output_streamer.stream_output([req], False)
        else:
            self._add_request_to_queue(req)

    def get_next_batch_to_run(self, running_batch: Any, last_batch: Any) -> Any:
        """Evict KV outside the windows of `last_batch`, abort a failed chunked request, then let SGLang schedule."""
        if last_batch:
            self.tree_cache.evict_outside_window(last_batch.reqs)
        if (chunked_req := self.chunked_req) and chunked_req.failure_reason:
            chunked_req.discard_output_reason = chunked_req.failure_reason
            self._pending_chunked_abort_req = chunked_req
        return super().get_next_batch_to_run(running_batch, last_batch)

    def run_batch(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        result = super().run_batch(batch, *args, **kwargs)
        batch.spec_info = None  # See `_relay_forward_payload`.
        return result

    def _relay_forward_payload(self, *_: object) -> None:
        """Do nothing: no state passes between steps on the device, since each request keeps its own on the host."""

    def _create_rswa_request(self, recv_req: Any, payload: RequestPayload, model_fingerprint: str) -> RswaRequest:
        fingerprint = WorkerFingerprint(sglang.__version__.partition("+")[0], model_fingerprint, payload.window)
        metrics_collector = self.metrics_collector if self.metrics_reporter.enable_metrics else None
        return RswaRequest(
            recv_req, payload, fingerprint, disagg_mode=self.disaggregation_mode, metrics_collector=metrics_collector
        )

    def _validate_rswa_request(self, req: RswaRequest) -> None:
        """Raise BackendError if `req` is for another model, has invalid lengths, or exceeds the whole KV pool."""
        payload = req.payload
        max_tokens = payload.sampling_params.max_tokens
        pool_slot_count = self.max_total_num_tokens
        if payload.model_fingerprint != self.tp_worker.model_runner.model.model_fingerprint:
            raise BackendError(f"SGLang runs {self.model_config.model_path}, which is not the front end's model.")
        check_request_length(payload.prompt_length, max_tokens, self.model_config.context_len)
        if not 0 <= len(req.origin_input_ids) - payload.prompt_length < max_tokens:
            raise BackendError(
                f"The request's {len(req.origin_input_ids)} input_ids do not match "
                f"prompt_length={payload.prompt_length} and max_tokens={max_tokens}."
            )
        if req.max_slot_count > pool_slot_count:
            raise BackendError(
                f"The request needs {req.max_slot_count} KV slots, and SGLang's pool has {pool_slot_count}."
            )
