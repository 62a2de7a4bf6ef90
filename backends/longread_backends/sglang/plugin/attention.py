"""The `rswa` attention backend, which runs Longread's kernels over SGLang's KV pool."""

from typing import Any

import numpy as np
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.runtime_context import get_schedule

from longread_backends.model_executor.kv_cache import KVCache
from longread_backends.model_executor.model_runner import ModelRunner
from longread_backends.protocol.errors import ModelError
from longread_backends.sglang.plugin.models.adapter import LongreadForCausalLM
from longread_backends.sglang.plugin.request import RswaRequest
from longread_kernels.window import CausalQueryRange


class RswaAttentionBackend(AttentionBackend):
    """Owns a Longread `ModelRunner` whose KV cache is a view of SGLang's pool.

    Query ranges hold indices into SGLang's `req_to_token` table. They are resolved to slots on the device, so no slot
    is copied to the host.
    """

    def __init__(self, model_runner: Any) -> None:
        super().__init__()
        model: LongreadForCausalLM = model_runner.model
        kv_pool = model_runner.token_to_kv_pool
        slot_table = model_runner.req_to_token_pool.req_to_token
        config = model.multimodal_model.decoder.config
        buffers = [kv_pool.get_kv_buffer(layer_index) for layer_index in range(config.layer_count)]
        first_keys = buffers[0][0]
        if [*first_keys.shape[1:]] != [config.kv_head_count, config.head_dim] or first_keys.dtype != model.ops.dtype:
            raise ModelError(
                f"The rswa backend needs SGLang's plain KV pool, of shape [slots, {config.kv_head_count}, "
                f"{config.head_dim}] in {model.ops.dtype}; it is {[*first_keys.shape]} in {first_keys.dtype}."
            )
        # Nothing else reads the pool, so it is reinterpreted as head-major, which the CPU kernels read a fifth faster.
        head_major_shape = config.kv_head_count, -1, config.head_dim
        layers = [
            (keys.view(head_major_shape).transpose(0, 1), values.view(head_major_shape).transpose(0, 1))
            for keys, values in buffers
        ]
        kv_cache = KVCache(layers, model_runner.max_running_requests, slot_table.numel(), slot_table.view(-1))
        self.runner = ModelRunner(model.multimodal_model, model.ops, kv_cache, get_schedule().chunked_prefill_size)
        self._slot_table_width: int = slot_table.shape[1]

    def build_query_range(self, req: RswaRequest, start: int, stop: int) -> CausalQueryRange:
        """Return positions [start, stop) of `req`, with the flat slot table indices of its prompt and its window."""
        window = req.window
        row_offset = req.kv.req_pool_idx * self._slot_table_width
        window_start = window.get_window_start(start)
        prefix_len = min(window.prefix_len, stop)
        table_indices = np.arange(row_offset, row_offset + prefix_len + max(0, stop - window_start), dtype=np.int32)
        table_indices[prefix_len:] += window_start - prefix_len
        return CausalQueryRange(window, start, stop, table_indices)
