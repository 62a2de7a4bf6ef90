"""Run each image mode and a range of decode batches once, so that no kernel compiles during a user's request.

Triton compiles a kernel for each tile size, and the tile size follows the row count. Every position is given KV slot 0,
so this must run before any request holds KV, and its outputs mean nothing.
"""

from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image

from longread_backends.model_executor.batch import ScheduledRequest
from longread_backends.model_executor.model_runner import ModelRunner
from longread_backends.models.processor import ModelProcessor
from longread_backends.protocol.generation import PROBE_TOKEN_IDS, GenerationRequest, SamplingParams
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS
from longread_kernels.window import CausalQueryRange, Window

_PAGE_SIZE_POINTS = 612, 792  # US Letter.
_GROUP_PAGE_COUNTS = 1, 2, 4, 16
_DECODE_BATCH_SIZES = 1, 4, 16, 64, 256  # In requests.
_SAMPLING_PARAMS = SamplingParams(max_tokens=1)
_REQUEST_ID = -1


@torch.inference_mode()
def warm_up_kernels(runner: ModelRunner, processor: ModelProcessor) -> None:
    """Prefill each image mode, then decode each batch size without drafts and with full-length drafts."""
    for request in build_image_requests(processor):
        _run_prefill(runner, request)
    for batch_size in _DECODE_BATCH_SIZES:
        for token_count in (1, 1 + MAX_DRAFT_TOKENS):
            _run_decode(runner, batch_size, token_count)


def build_image_requests(processor: ModelProcessor) -> Iterator[GenerationRequest]:
    """Yield a request for a single page and, if the model takes page groups, one for each of several group sizes."""
    groups = [(processor.image_processor, 1)]
    if processor.multi_page_config:
        groups += [(processor.multi_page_config.image_processor, page_count) for page_count in _GROUP_PAGE_COUNTS]
    for image_processor, page_count in groups:
        # Not white, since an encoder may skip white tiles.
        page = Image.new("RGB", image_processor.get_render_size(*_PAGE_SIZE_POINTS), "grey")
        images = image_processor.preprocess_image(page) * page_count
        yield GenerationRequest(processor.build_ocr_prompt(images), _SAMPLING_PARAMS, images)


def _run_prefill(runner: ModelRunner, request: GenerationRequest) -> None:
    prompt_length = len(request.prompt_token_ids)
    runner.add_request(_REQUEST_ID, request)
    for start in range(0, prompt_length, runner.chunked_prefill_size):
        stop = min(start + runner.chunked_prefill_size, prompt_length)
        query_range = _build_query_range(prompt_length, start, stop)
        sampled_row_count = 1 if stop == prompt_length else 0
        scheduled = ScheduledRequest(_REQUEST_ID, query_range, (), _SAMPLING_PARAMS, sampled_row_count)
        runner.launch_batch((scheduled,), [runner.embed_prompt_chunk(scheduled)]).wait_for_tokens()


def _run_decode(runner: ModelRunner, batch_size: int, token_count: int) -> None:
    """Run one decode step of up to `batch_size` requests, with `token_count` rows each."""
    query_range = _build_query_range(len(PROBE_TOKEN_IDS), len(PROBE_TOKEN_IDS), len(PROBE_TOKEN_IDS) + token_count)
    scheduled = ScheduledRequest(
        _REQUEST_ID, query_range, PROBE_TOKEN_IDS[:1] * token_count, _SAMPLING_PARAMS, token_count
    )
    # A CUDA graph's buffers are sized for the largest batch that the KV cache can hold.
    fitting_batch_size = min(
        batch_size, runner.kv_cache.max_sequence_count, runner.kv_cache.max_kv_token_count // len(query_range.slots)
    )
    if fitting_batch_size:
        runner.launch_batch((scheduled,) * fitting_batch_size, []).wait_for_tokens()


def _build_query_range(prompt_length: int, start: int, stop: int) -> CausalQueryRange:
    """Return the range [start, stop) under full attention, with every position in KV slot 0."""
    return CausalQueryRange(Window(prompt_length, None), start, stop, np.zeros(stop, np.int32))
