"""Load a checkpoint onto a device, and choose the batching limits and draft proposers for that device."""

from typing import NamedTuple

import torch

from longread_backends.host_resources import get_usable_cpu_count
from longread_backends.model_executor.draft_pool import DraftWorkerPool
from longread_backends.models import import_family_module
from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.network import MultiModalModel
from longread_backends.models.processor import ModelProcessor
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.errors import ModelError
from longread_backends.spec_decode.proposer_registry import LocalProposerRegistry, ProposerRegistry
from longread_kernels.attention_check import is_attention_correct
from longread_kernels.operators import Operators

KV_CACHE_MEMORY_RATIO = 0.6  # Of the memory free after the weights load. The rest is for activations and page images.
_MAX_DRAFT_WORKERS = 8  # Already more than one engine can keep busy.
_CPU_CORES_PER_DRAFT_WORKER = 2

_ACCELERATOR_MAX_RUNNING_REQUESTS = 512
_ACCELERATOR_PREFILL_CHUNK_TOKENS = 4096
# A CPU is compute-bound at a few requests per thread. More would only use memory and delay the first pages.
_CPU_RUNNING_REQUESTS_PER_THREAD = 4
_CPU_MAX_RUNNING_REQUESTS = 64
_CPU_DENSE_PREFILL_CHUNK_TOKENS = 128
_CPU_MOE_PREFILL_CHUNK_TOKENS = 500  # A prefill chunk reads all experts' weights, so it takes more rows to amortize.


class BatchingConfig(NamedTuple):
    """The default scheduler limits for a device."""

    max_running_requests: int
    chunked_prefill_size: int  # The maximum number of prompt tokens in one batch.


def load_multimodal_model(checkpoint: Checkpoint, ops: Operators) -> MultiModalModel:
    """Load the checkpoint's model on `ops.device`, and check that it used every tensor.

    On CUDA, raises ModelError if the attention kernel differs from the reference at the decoder's head shape.
    """
    weights = CheckpointWeights(checkpoint, ops.device)
    model: MultiModalModel = import_family_module(checkpoint, "network").load_model(checkpoint, weights, ops)
    weights.check_all_loaded()
    config = model.decoder.config
    if ops.device.type == "cuda" and not is_attention_correct(
        ops, config.head_count, config.kv_head_count, config.head_dim
    ):
        raise ModelError(f"The {ops.name} kernels' attention disagrees with the reference on this GPU.")
    return model


def create_proposer_registry(
    checkpoint: Checkpoint, processor: ModelProcessor, ops: Operators, engine_count: int = 1
) -> ProposerRegistry:
    """Return a pool of draft workers on CUDA if the cores, split among `engine_count` engines, allow at least two.

    Otherwise proposers run in this process. CPU kernels use every core, and run too few requests to need workers.
    """
    worker_count = 0
    if ops.device.type == "cuda":
        worker_count = min(_MAX_DRAFT_WORKERS, get_usable_cpu_count() // engine_count // _CPU_CORES_PER_DRAFT_WORKER)
    if worker_count > 1:
        return DraftWorkerPool(checkpoint, worker_count)
    return LocalProposerRegistry(processor.tokenizer, processor.markup)


def choose_batching_config(device: torch.device, thread_count: int, *, is_moe: bool) -> BatchingConfig:
    """Return the batching limits for `device`. `thread_count` and `is_moe` matter only on a CPU."""
    if device.type != "cpu":
        return BatchingConfig(_ACCELERATOR_MAX_RUNNING_REQUESTS, _ACCELERATOR_PREFILL_CHUNK_TOKENS)
    return BatchingConfig(
        min(_CPU_MAX_RUNNING_REQUESTS, _CPU_RUNNING_REQUESTS_PER_THREAD * thread_count),
        _CPU_MOE_PREFILL_CHUNK_TOKENS if is_moe else _CPU_DENSE_PREFILL_CHUNK_TOKENS,
    )
