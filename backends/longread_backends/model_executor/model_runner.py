"""Convert a scheduled batch to tensors, and run the model's forward pass on them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longread_backends.model_executor.batch import ScheduleBatch, ScheduledRequest
from longread_backends.model_executor.cuda_graphs import CudaGraphRunner
from longread_backends.model_executor.kv_cache import KVCache
from longread_backends.model_executor.step_output import StepOutput
from longread_backends.models.network import ForwardBatch, MultiModalModel
from longread_backends.protocol.generation import GenerationRequest
from longread_kernels.attention_metadata import AttentionMetadata, build_attention_metadata
from longread_kernels.operators import Operators
from longread_kernels.transfer import copy_to_device
from longread_kernels.window import CausalQueryRange


class PromptChunk(NamedTuple):
    """The decoder input of one prefill chunk."""

    embeddings: Tensor  # [rows, hidden_size], float32.
    image_token_mask: NDArray[np.bool_]  # [rows], true at image tokens.


class _LazyPromptEmbeddings:
    """A prompt's embeddings, computed as prefill reaches them. Positions before its first chunk have cached KV."""

    def __init__(self, iter_embeddings: Callable[[int], Iterator[Tensor]], image_token_mask: NDArray[np.bool_]) -> None:
        """`iter_embeddings(start)` yields the embeddings from position `start` on, in tensors of any row count."""
        self._iter_embeddings = iter_embeddings
        self._image_token_mask = image_token_mask
        self._iterator: Iterator[Tensor] | None = None
        self._buffered: list[Tensor] = []

    def take_chunk(self, start: int, stop: int) -> PromptChunk:
        """Return positions [start, stop). After the first call, `start` must equal the previous `stop`."""
        row_count = stop - start
        self._iterator = self._iterator or self._iter_embeddings(start)
        while sum(map(len, self._buffered)) < row_count:
            self._buffered.append(next(self._iterator))
        embeddings = torch.cat(self._buffered) if len(self._buffered) > 1 else self._buffered[0]
        self._buffered = [embeddings[row_count:]]
        return PromptChunk(embeddings[:row_count], self._image_token_mask[start:stop])


class ModelRunner:
    """Runs forward passes over `kv_cache`, with CUDA graphs for decode rows if the kernels and the model allow it."""

    def __init__(self, model: MultiModalModel, ops: Operators, kv_cache: KVCache, chunked_prefill_size: int) -> None:
        self._model = model
        self._ops = ops
        self.kv_cache = kv_cache
        self.chunked_prefill_size = chunked_prefill_size
        self.decoder = model.decoder
        self.image_token_id = model.image_token_id
        self._prompt_embeddings: dict[int, _LazyPromptEmbeddings] = {}
        self._graph_runner: CudaGraphRunner | None = None
        if ops.supports_cuda_graph and self.decoder.supports_cuda_graphs:
            hidden_size = self.decoder.config.hidden_size
            self._graph_runner = CudaGraphRunner(self._run_decoder, hidden_size, kv_cache, ops.device)

    def add_request(self, request_id: int, request: GenerationRequest, output_token_ids: Sequence[int] = ()) -> None:
        """Register what the request's prefill covers: its prompt, then the `output_token_ids` of a resumed request."""
        image_token_mask = np.pad(np.equal(request.prompt_token_ids, self.image_token_id), (0, len(output_token_ids)))
        iter_embeddings = partial(self._iter_prefill_embeddings, request, output_token_ids)
        self._prompt_embeddings[request_id] = _LazyPromptEmbeddings(iter_embeddings, image_token_mask)

    def remove_request(self, request_id: int) -> None:
        self._prompt_embeddings.pop(request_id, None)

    def embed_prompt_chunk(self, scheduled_request: ScheduledRequest) -> PromptChunk:
        """Return the embeddings of the request's next prefill chunk, encoding any images that it reaches."""
        query_range = scheduled_request.query_range
        chunk = self._prompt_embeddings[scheduled_request.request_id].take_chunk(query_range.start, query_range.stop)
        if scheduled_request.sampled_row_count:  # This is the last chunk, so the request's images can be released.
            self.remove_request(scheduled_request.request_id)
        return chunk

    def launch_batch(self, batch: ScheduleBatch, prompt_chunks: Sequence[PromptChunk]) -> StepOutput:
        """Queue the forward pass and the sampling on the device.

        `prompt_chunks` has one entry for each request of `batch` without `token_ids`, in the same order.
        """
        token_ids = [token_id for scheduled in batch for token_id in scheduled.token_ids]
        prompt_embeddings = [chunk.embeddings for chunk in prompt_chunks]
        hidden_states = torch.cat(
            [self.decoder.embed_tokens(token_ids), *prompt_embeddings] if token_ids else prompt_embeddings
        )
        query_ranges = [scheduled.query_range for scheduled in batch]
        eager_states = hidden_states
        eager_ranges = query_ranges
        if self._graph_runner and token_ids:
            decode_request_count = len(batch) - len(prompt_chunks)
            self._graph_runner.forward(hidden_states[: len(token_ids)], query_ranges[:decode_request_count])
            eager_states = hidden_states[len(token_ids) :]
            eager_ranges = query_ranges[decode_request_count:]
        if eager_ranges:
            forward_batch = self._build_forward_batch(eager_ranges, prompt_chunks, len(eager_states))
            self.decoder.forward(eager_states, forward_batch, self.kv_cache.layers)
        if prompt_chunks:  # Without prefill chunks, every row is sampled.
            sampled_rows = np.array(_list_sampled_rows(batch), np.int64)
            hidden_states = hidden_states[copy_to_device(sampled_rows, self._ops.device)]
        return StepOutput(self.decoder, self._ops, batch, hidden_states)

    def _run_decoder(self, hidden_states: Tensor, attention_metadata: AttentionMetadata) -> None:
        self.decoder.forward(hidden_states, ForwardBatch(attention_metadata), self.kv_cache.layers)

    def _build_forward_batch(
        self, query_ranges: Sequence[CausalQueryRange], prompt_chunks: Sequence[PromptChunk], row_count: int
    ) -> ForwardBatch:
        """Return the decoder's metadata for `row_count` rows, the last of which are those of `prompt_chunks`."""
        device = self._ops.device
        slot_table = self.kv_cache.slot_table
        image_token_indices = None
        if prompt_chunks:
            mask = np.concatenate([chunk.image_token_mask for chunk in prompt_chunks])
            if mask.any():
                image_token_indices = copy_to_device(np.flatnonzero(mask) + row_count - len(mask), device)
        attention_metadata = build_attention_metadata(query_ranges, device, slot_table=slot_table)
        return ForwardBatch(attention_metadata, query_ranges, image_token_indices, slot_table)

    def _iter_prefill_embeddings(
        self, request: GenerationRequest, output_token_ids: Sequence[int], cached_token_count: int
    ) -> Iterator[Tensor]:
        """Yield the embeddings of the prompt after its first `cached_token_count` tokens, then of the output tokens."""
        prompt_token_ids = request.prompt_token_ids
        if cached_token_count and self._model.image_token_id not in prompt_token_ids[cached_token_count:]:
            text_token_ids = [*prompt_token_ids[cached_token_count:], *output_token_ids]  # No image is left to encode.
        else:
            text_token_ids = [*output_token_ids]
            rows_to_skip = cached_token_count
            for embeddings in self._model.embed_prompt(prompt_token_ids, request.images, self.chunked_prefill_size):
                yield embeddings[rows_to_skip:]
                rows_to_skip = max(0, rows_to_skip - len(embeddings))
        for start in range(0, len(text_token_ids), self.chunked_prefill_size):
            yield self.decoder.embed_tokens(text_token_ids[start : start + self.chunked_prefill_size])


def _list_sampled_rows(batch: ScheduleBatch) -> list[int]:
    """Return the indices, among all rows of `batch`, of each request's last `sampled_row_count` rows."""
    sampled_rows: list[int] = []
    end_row = 0
    for scheduled in batch:
        end_row += scheduled.query_range.stop - scheduled.query_range.start
        sampled_rows.extend(range(end_row - scheduled.sampled_row_count, end_row))
    return sampled_rows
