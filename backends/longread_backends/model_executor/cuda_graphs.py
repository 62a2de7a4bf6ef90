"""Decode steps as CUDA graphs. A batch is padded to a bucket shape, and each shape is captured on first use."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from longread_backends.model_executor.kv_cache import KVCache
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS
from longread_kernels.attention_metadata import AttentionMetadata, CudaGraphBuffers, build_attention_metadata
from longread_kernels.window import CausalQueryRange

_MAX_QUERY_LENGTH = MAX_DRAFT_TOKENS + 1  # Rows of one request in a decode step.


def round_up_to_bucket(count: int) -> int:
    """Return the smallest of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on that is at least `count`."""
    granularity = 1 << max(0, (count - 1).bit_length() - 2)
    return -(-count // granularity) * granularity


class CudaGraphRunner:
    """Captures and replays `run_decoder`. Only one graph runs at a time, so all share input buffers and memory pool."""

    def __init__(
        self,
        run_decoder: Callable[[Tensor, AttentionMetadata], None],
        hidden_size: int,
        kv_cache: KVCache,
        device: torch.device,
    ) -> None:
        self._run_decoder = run_decoder
        self._slot_table = kv_cache.slot_table
        self._device = device
        max_sequence_count = round_up_to_bucket(kv_cache.max_sequence_count)
        max_row_count = round_up_to_bucket(max_sequence_count * _MAX_QUERY_LENGTH)
        self._hidden_states_buffer = torch.zeros(max_row_count, hidden_size, device=device)
        metadata_size = CudaGraphBuffers.get_buffer_size(max_sequence_count, max_row_count, kv_cache.max_kv_token_count)
        self._metadata_buffer = torch.zeros(metadata_size, dtype=torch.int32, device=device)
        self._graphs: dict[tuple[int, int], torch.cuda.CUDAGraph] = {}  # By padded row count and sequence count.
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream(device)

    def forward(self, hidden_states: Tensor, query_ranges: Sequence[CausalQueryRange]) -> None:
        """Run the decoder in place on `hidden_states`, float32 [rows, hidden_size], the rows of `query_ranges`."""
        row_count = len(hidden_states)
        padded_row_count = max(_MAX_QUERY_LENGTH, round_up_to_bucket(row_count))
        padded_sequence_count = round_up_to_bucket(len(query_ranges))
        shape = padded_row_count, padded_sequence_count
        buffers = CudaGraphBuffers(self._metadata_buffer, padded_sequence_count, padded_row_count, _MAX_QUERY_LENGTH)
        attention_metadata = build_attention_metadata(query_ranges, self._device, buffers, self._slot_table)
        if shape not in self._graphs:
            self._fill_input_buffer(hidden_states, padded_row_count)
            self._graphs[shape] = self._capture_graph(self._hidden_states_buffer[:padded_row_count], attention_metadata)
        self._fill_input_buffer(hidden_states, padded_row_count)
        self._graphs[shape].replay()
        hidden_states.copy_(self._hidden_states_buffer[:row_count])

    def _fill_input_buffer(self, hidden_states: Tensor, padded_row_count: int) -> None:
        self._hidden_states_buffer[: len(hidden_states)] = hidden_states
        self._hidden_states_buffer[len(hidden_states) : padded_row_count] = 0

    def _capture_graph(self, hidden_states: Tensor, attention_metadata: AttentionMetadata) -> torch.cuda.CUDAGraph:
        """Return a graph of `run_decoder` on these static buffers. This overwrites `hidden_states`."""
        # Kernels cannot be loaded during a capture, so they run once before it. The replay stores the same KV again.
        self._run_decoder(hidden_states, attention_metadata)
        graph = torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would also synchronize the device and empty the allocator's cache.
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(self._memory_pool)
            try:
                self._run_decoder(hidden_states, attention_metadata)
            finally:
                graph.capture_end()
        return graph
