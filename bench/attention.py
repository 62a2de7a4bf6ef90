"""Measure the memory bandwidth of attention over a 40-page prefix, relative to that of a copy on the same GPU."""

from statistics import median

import numpy as np
import torch

from longread_backends.embedded.kv_blocks import KV_BLOCK_SIZE
from longread_kernels.attention_metadata import build_attention_metadata
from longread_kernels.window import CausalQueryRange, Window

# Unlimited-OCR's dimensions.
PREFIX_LENGTH = 273 * 40 + 5
WINDOW_SIZE = 128
LAYER_COUNT = 12
HEAD_COUNT = 10
HEAD_DIM = 128

REPEAT_COUNT = 15
_QUERY_START = 20_000  # A position at which the window is full.


def measure_graph_replay_seconds(launch_kernels):
    """Capture `launch_kernels()` in a CUDA graph, and return its median replay time, which excludes launch overhead."""
    launch_kernels()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch_kernels()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPEAT_COUNT + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1000


def measure_copy_bandwidth():
    """Return the bytes read and written per second by an elementwise kernel over 2 GiB."""
    source = torch.randn(1 << 29, device="cuda")
    destination = torch.empty_like(source)
    return 2 * source.nbytes / measure_graph_replay_seconds(lambda: torch.neg(source, out=destination))


def measure_attention_bandwidth(ops, request_count, query_length):
    """Return the KV bytes read per second by attention for `request_count` requests of `query_length` rows each.

    All layers run in sequence, so that no KV stays in the GPU's cache. The KV blocks are in random order.
    """
    kv_length = PREFIX_LENGTH + WINDOW_SIZE + query_length - 1
    block_ids = np.random.default_rng(0).permutation(request_count * (kv_length // KV_BLOCK_SIZE + 1)).astype(np.int32)
    slots = np.add.outer(block_ids * KV_BLOCK_SIZE, np.arange(KV_BLOCK_SIZE, dtype=np.int32)).reshape(request_count, -1)
    window = Window(PREFIX_LENGTH, WINDOW_SIZE)
    query_ranges = [
        CausalQueryRange(window, _QUERY_START, _QUERY_START + query_length, request_slots[:kv_length])
        for request_slots in slots
    ]
    metadata = build_attention_metadata(query_ranges, ops.device)
    tensor_options = {"dtype": ops.dtype, "device": ops.device}
    kv_cache = torch.randn(LAYER_COUNT, 2, HEAD_COUNT, slots.size, HEAD_DIM, **tensor_options).transpose(2, 3)
    queries = torch.randn(request_count * query_length, HEAD_COUNT, HEAD_DIM, **tensor_options)
    duration_seconds = measure_graph_replay_seconds(
        lambda: [ops.compute_attention(metadata, queries, *layer_kv) for layer_kv in kv_cache]
    )
    return request_count * kv_length * LAYER_COUNT * 2 * HEAD_COUNT * HEAD_DIM * ops.dtype.itemsize / duration_seconds


def print_bandwidth_report(ops_implementations):
    """Print the attention bandwidth of each `Operators` as a percentage of the copy bandwidth."""
    copy_bandwidth = measure_copy_bandwidth()
    print(f"A copy moves {copy_bandwidth / 1e12:.2f} TB/s.")
    for ops in ops_implementations:
        for request_count in (1, 4, 32):
            ratios = [
                f"{measure_attention_bandwidth(ops, request_count, length) / copy_bandwidth:.0%} with {length}"
                for length in (1, 32)
            ]
            print(f"Attention in {ops.name}, {request_count} requests: {', '.join(ratios)} tokens each")
