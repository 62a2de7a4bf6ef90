"""Print the Triton kernel variants that an H100 would compile in the warm-up, and for requests after it.

Unlimited-OCR runs at full size on meta tensors, so nothing is computed or compiled. Run as a script.
"""

import json
import random
from unittest import mock

import numpy as np
import torch
import triton
from PIL import Image

from bench import UNLIMITED_OCR_DIRECTORY, recordings
from bench.teacher_forcing import ScriptedProposerRegistry
from longread_backends.embedded.engine import EmbeddedEngine
from longread_backends.embedded.memory_sizing import allocate_kv_cache
from longread_backends.embedded.scheduler import SchedulerConfig
from longread_backends.model_executor.batch import SampledToken
from longread_backends.model_executor.cuda_graphs import CudaGraphRunner
from longread_backends.model_executor.model_runner import ModelRunner
from longread_backends.model_executor.step_output import StepOutput
from longread_backends.model_executor.warm_up import warm_up_kernels
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.models.unlimited_ocr import network
from longread_backends.models.weights import CheckpointWeights
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_kernels.gpu import TritonOperators
from longread_kernels.gpu.tiling import GpuProperties
from tests.support.absent_gpu import install_stub_driver

META_DEVICE = torch.device("meta")
SCHEDULER_CONFIG = SchedulerConfig(
    kv_block_count=46_000,
    max_running_requests=512,
    chunked_prefill_size=4096,
    max_model_len=32768,
    window=128,
    max_concurrent_batches=2,
)
IMAGE_SIZES = [(300, 200), (700, 700), (1300, 650), (2550, 3300), (2480, 3508), (3000, 1688)]


class MetaWeights(CheckpointWeights):
    """Checkpoint weights that are meta tensors of the requested shapes. No file is read."""

    def __init__(self):
        self._device = META_DEVICE
        self._unloaded_tensor_paths = {}

    def load_tensors(self, names, *shape):
        return [torch.empty(shape, dtype=torch.bfloat16, device=META_DEVICE) for _ in names]


def patch_device_calls():
    """Stub the CUDA-only calls: capturing a graph runs the decoder once, and every row samples token 5."""

    def capture_graph(graph_runner, hidden_states, attention_metadata):
        graph_runner._run_decoder(hidden_states, attention_metadata)
        return mock.Mock()

    torch.cuda.graph_pool_handle = torch.cuda.Stream = mock.Mock()
    CudaGraphRunner._capture_graph = capture_graph
    StepOutput.wait_for_tokens = lambda output: [
        [SampledToken(5, 0.0)] * scheduled.sampled_row_count for scheduled in output.batch
    ]
    original_to = torch.Tensor.to
    torch.Tensor.to = lambda tensor, *args, **kwargs: (
        tensor if args == ("cpu",) else original_to(tensor, *args, **kwargs)
    )


def build_batches(processor):
    """Yield the requests to run together: single pages, page groups, and many short prompts."""
    base_image = np.zeros((1024, 1024, 3), np.uint8)
    single_pages = [processor.image_processor.preprocess_image(Image.new("RGB", size)) for size in IMAGE_SIZES]
    page_groups = [(base_image,) * page_count for page_count in (*range(1, 10), 12, 20)]
    requests = [
        GenerationRequest(processor.build_ocr_prompt(images), SamplingParams(40), images, draft_text_layers=())
        for images in single_pages + page_groups
    ]
    yield from ([request] for request in requests)
    yield requests
    for request_count in (2, 3, 7, 20, 50, 130, 512):
        yield [GenerationRequest((5,) * 8, SamplingParams(40), draft_text_layers=())] * request_count


@torch.inference_mode()
def main():
    variants = set()

    def record_and_skip_compilation(fn, key, **_):
        variants.add((fn.name.rpartition(".")[2], str(key)))
        return True

    install_stub_driver(90)
    patch_device_calls()
    triton.knobs.runtime.jit_cache_hook = record_and_skip_compilation
    processor = recordings.load_released_processor()
    ops = TritonOperators(META_DEVICE, torch.bfloat16, GpuProperties(132, has_hopper_features=True))
    model = network.load_model(resolve_checkpoint(str(UNLIMITED_OCR_DIRECTORY / "checkpoint")), MetaWeights(), ops)
    kv_cache = allocate_kv_cache(model.decoder, ops, SCHEDULER_CONFIG)
    runner = ModelRunner(model, ops, kv_cache, SCHEDULER_CONFIG.chunked_prefill_size)
    warm_up_kernels(runner, processor)
    warm_up_variants = set(variants)
    rng = random.Random(0)
    proposer_registry = ScriptedProposerRegistry(lambda *_: [5] * rng.randrange(32))
    engine = EmbeddedEngine(runner, SCHEDULER_CONFIG, processor, proposer_registry)
    for requests in build_batches(processor):
        for request_id, request in enumerate(requests):
            engine.add_request(request_id, request)
        while not engine.is_idle:
            assert not any(isinstance(event, Exception) for _, event in engine.run_step().events)
    print(json.dumps({"warm_up": sorted(warm_up_variants), "requests": sorted(variants - warm_up_variants)}))


if __name__ == "__main__":
    main()
