"""Engine startup: size the scheduler and the KV cache to the free memory, and run a probe request."""

import torch

from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.embedded.kv_blocks import KV_BLOCK_SIZE, count_kv_blocks
from longread_backends.embedded.scheduler import SchedulerConfig
from longread_backends.model_executor.hardware import get_free_memory_bytes
from longread_backends.model_executor.kv_cache import KVCache
from longread_backends.model_executor.loading import KV_CACHE_MEMORY_RATIO, choose_batching_config
from longread_backends.models.network import Decoder, MultiModalModel
from longread_backends.models.processor import ModelProcessor
from longread_backends.protocol.errors import ModelError
from longread_backends.protocol.generation import PROBE_TOKEN_IDS, GenerationRequest, SamplingParams
from longread_kernels.operators import Operators

_ALIGNMENT_BLOCKS_PER_REQUEST = 2  # The shared prefix and the rest of the prompt can each end in a partial block.
_MIN_KV_BLOCK_COUNT = 2  # One for a prompt and one for its output.
_ACCELERATOR_CONCURRENT_BATCHES = 2  # The host prepares one batch while the device runs the other.
_PROBE_REQUEST_ID = -1


def build_scheduler_config(
    processor: ModelProcessor, model: MultiModalModel, ops: Operators, window: int | None
) -> SchedulerConfig:
    """Return the batching limits for `ops.device`, with a KV cache of at most KV_CACHE_MEMORY_RATIO of free memory.

    Call it after the weights are loaded. Raises ModelError if the KV cache would be too small for any request.
    """
    decoder_config = model.decoder.config
    max_running_requests, chunked_prefill_size = choose_batching_config(
        ops.device, torch.get_num_threads(), is_moe=decoder_config.moe_config is not None
    )
    budget_bytes = int(KV_CACHE_MEMORY_RATIO * get_free_memory_bytes(ops.device))
    block_bytes = KV_BLOCK_SIZE * decoder_config.get_kv_bytes_per_token(ops.dtype)
    max_blocks_per_request = count_kv_blocks(processor.max_model_len) + _ALIGNMENT_BLOCKS_PER_REQUEST
    kv_block_count = min(budget_bytes // block_bytes, max_running_requests * max_blocks_per_request)
    if kv_block_count < _MIN_KV_BLOCK_COUNT:
        raise ModelError(
            f"The weights leave {budget_bytes} bytes for the KV cache; "
            f"the minimum is {_MIN_KV_BLOCK_COUNT * block_bytes} ({_MIN_KV_BLOCK_COUNT * KV_BLOCK_SIZE} KV slots)."
        )
    return SchedulerConfig(
        kv_block_count,
        max_running_requests,
        chunked_prefill_size,
        processor.max_model_len,
        window,
        max_concurrent_batches=1 if ops.device.type == "cpu" else _ACCELERATOR_CONCURRENT_BATCHES,
    )


def allocate_kv_cache(decoder: Decoder, ops: Operators, scheduler_config: SchedulerConfig) -> KVCache:
    """Return an uninitialized KV cache. It is stored head-major, so one head's keys in one block are contiguous."""
    config = decoder.config
    slot_count = scheduler_config.kv_block_count * KV_BLOCK_SIZE
    storage = torch.empty(
        config.layer_count, 2, config.kv_head_count, slot_count, config.head_dim, dtype=ops.dtype, device=ops.device
    )
    layers = [(keys, values) for keys, values in storage.transpose(2, 3)]
    return KVCache(layers, scheduler_config.max_running_requests, slot_count)


def run_probe_request(engine: EmbeddedEngine) -> None:
    """Run one prefill and one decode step, which compiles or loads the decoder's kernels. Raises ModelError."""
    engine.add_request(_PROBE_REQUEST_ID, GenerationRequest(PROBE_TOKEN_IDS, SamplingParams(max_tokens=2)))
    while not engine.is_idle:
        for _, event in engine.run_step().events:
            if isinstance(event, Exception):
                raise ModelError(str(event))
