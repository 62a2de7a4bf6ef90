"""Attention kernels against a float64 reference, and the metadata that they take."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longread_backends.model_executor.hardware import choose_operators
from longread_kernels.attention_check import is_attention_correct
from longread_kernels.attention_metadata import CudaGraphBuffers, build_attention_metadata
from longread_kernels.cpu import CpuOperators
from longread_kernels.flashinfer_metadata import build_flashinfer_metadata
from longread_kernels.reference import ReferenceOperators
from longread_kernels.window import CausalQueryRange, NonCausalQueryRange, Window
from tests.support.oracle import build_reference_mask

CPU_DEVICE = torch.device("cpu")
# (head_count, kv_head_count, head_dim)
HEAD_SHAPES = st.sampled_from([(9, 3, 64), (4, 4, 128), (2, 1, 8), (3, 3, 22), (10, 2, 96)])


@st.composite
def draw_sequence(draw):
    """Draw (prefix_len, window_size, start, stop): a prefill chunk, a decode token, a draft, or a replay of both."""
    prefix_len = draw(st.integers(1, 200))
    start = draw(st.integers(0, 400))
    window_size = draw(st.sampled_from([None, 1, 7, 128]))
    query_count = draw(st.sampled_from([1, 2, 17, 32, 70]))
    return prefix_len, window_size, start, start + query_count


def compute_reference_attention(queries, keys, values, mask):
    """Return grouped-query attention in float64. `mask` is [query_count, key_count], True where a query attends."""
    group_size = queries.shape[1] // keys.shape[1]
    keys, values = (x.double().repeat_interleave(group_size, 1) for x in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) / queries.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1), values).flatten(1)


def run_paged_attention(ops, sequences, head_shape):
    """Return the actual and expected attention outputs for random `sequences`, stored in shuffled KV cache slots."""
    head_count, kv_head_count, head_dim = head_shape
    torch.manual_seed(0)
    kv_cache = torch.full((2, 1500, kv_head_count, head_dim), torch.nan, dtype=ops.dtype)  # NaN exposes a wrong read.
    free_slots = np.random.default_rng(0).permutation(1500).astype(np.int32)
    query_ranges, queries, new_kv, expected = [], [], [], []
    for prefix_len, window_size, start, stop in sequences:
        kv = torch.randn(2, stop, kv_head_count, head_dim).to(ops.dtype)
        mask = build_reference_mask(stop, prefix_len, window_size)[start:]
        key_positions = mask.any(0).nonzero()[:, 0]
        slots, free_slots = free_slots[: len(key_positions)], free_slots[len(key_positions) :]
        query_count = stop - start
        kv_cache[:, slots[:-query_count]] = kv[:, key_positions[:-query_count]]
        query_ranges.append(CausalQueryRange(Window(prefix_len, window_size), start, stop, slots))
        queries.append(torch.randn(query_count, head_count, head_dim).to(ops.dtype))
        new_kv.append(kv[:, start:])
        expected.append(compute_reference_attention(queries[-1], *kv, mask))
    metadata = build_attention_metadata(query_ranges, ops.device)
    for new_entries, cache in zip(torch.cat(new_kv, 1), kv_cache, strict=True):
        ops.store_kv_cache(metadata, new_entries, cache)
    return ops.compute_attention(metadata, torch.cat(queries), *kv_cache), torch.cat(expected)


def test_query_attends_to_prefix_and_window_in_any_slots(ops, assert_close):
    is_interpreted = ops.name == "Triton" and ops.device == CPU_DEVICE

    @settings(max_examples=8 if is_interpreted else 40)  # The interpreter is slow.
    @given(st.lists(draw_sequence(), min_size=1, max_size=3), HEAD_SHAPES)
    def check_batch(sequences, head_shape):
        assert_close(*run_paged_attention(ops, sequences, head_shape))

    check_batch()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("draft_start", [100, 250, 375])
def test_cpu_attention_is_bitwise_equal_for_decode_and_draft(dtype, draft_start):
    """Each draft extends into a key block that is fully masked for its first tokens."""
    torch.manual_seed(0)
    ops = CpuOperators(dtype, 2)
    kv_cache = torch.randn(2, 420, 30, 64).to(dtype)
    queries = torch.randn(420, 90, 64).to(dtype)

    def run_attention(start, stop):
        query_range = CausalQueryRange(Window(50, None), start, stop, np.arange(stop, dtype=np.int32))
        metadata = build_attention_metadata([query_range], CPU_DEVICE)
        return ops.compute_attention(metadata, queries[start:stop], *kv_cache)

    draft_output = run_attention(draft_start, draft_start + 32)
    decode_outputs = [run_attention(position, position + 1) for position in range(draft_start, draft_start + 32)]
    assert torch.equal(draft_output, torch.cat(decode_outputs))


@pytest.mark.parametrize(("query_count", "key_count"), [(1, 1), (5, 300), (130, 129)])
def test_non_causal_range_attends_to_all_its_slots(ops, assert_close, query_count, key_count):
    torch.manual_seed(0)
    q = torch.randn(query_count, 4, 64).to(ops.dtype)
    k, v = torch.randn(2, 2 * key_count, 4, 64).to(ops.dtype)
    even_slots = np.arange(0, 2 * key_count, 2, dtype=np.int32)
    metadata = build_attention_metadata([NonCausalQueryRange(query_count, even_slots)], ops.device)
    expected = compute_reference_attention(q, k[::2], v[::2], torch.ones(query_count, key_count, dtype=torch.bool))
    assert_close(ops.compute_attention(metadata, q, k, v), expected)


def test_dominant_key_does_not_round_small_attention_weights_to_zero(ops, assert_close):
    torch.manual_seed(0)
    q = torch.ones(1, 1, 64)
    k = torch.randn(500, 1, 64) * 0.5
    v = torch.randn(500, 1, 64) + 20
    k[0] = 1.25
    v[0] = 0
    q, k, v = (x.to(ops.dtype) for x in (q, k, v))
    metadata = build_attention_metadata([NonCausalQueryRange(1, np.arange(500, dtype=np.int32))], ops.device)
    expected = compute_reference_attention(q, k, v, torch.ones(1, 500, dtype=torch.bool))
    assert_close(ops.compute_attention(metadata, q, k, v), expected)


@pytest.mark.parametrize(("grid_count", "grid_size", "head_dim"), [(3, 3, 8), (2, 14, 64), (1, 20, 22)])
def test_grid_attention_adds_relative_position_bias(ops, assert_close, grid_count, grid_size, head_dim):
    torch.manual_seed(0)
    qkv = torch.randn(grid_count, grid_size * grid_size, 3, 2, head_dim).to(ops.dtype)
    rel_pos_embeddings = (torch.randn(2, 2 * grid_size - 1, head_dim) / head_dim).to(ops.dtype)
    y = torch.arange(grid_size * grid_size) // grid_size
    x = torch.arange(grid_size * grid_size) % grid_size
    pair_embeddings = sum(
        table.double()[coordinates[:, None] - coordinates + grid_size - 1]
        for table, coordinates in zip(rel_pos_embeddings, (y, x), strict=True)
    )
    q, k, v = qkv.double().unbind(2)
    scores = torch.einsum("sqhd,skhd->shqk", q, k) / head_dim**0.5 + torch.einsum("sqhd,qkd->shqk", q, pair_embeddings)
    expected = torch.einsum("shqk,skhd->sqhd", scores.softmax(-1), v).flatten(2)
    assert_close(ops.compute_grid_attention(qkv, rel_pos_embeddings), expected)


def test_startup_check_accepts_kernels_and_rejects_off_by_one_window(ops, monkeypatch):
    assert is_attention_correct(ops, 4, 2, 64)
    compute_attention = ops.compute_attention

    def compute_with_longer_window(metadata, *tensors):
        return compute_attention(metadata._replace(window_starts=metadata.window_starts - 1), *tensors)

    monkeypatch.setattr(ops, "compute_attention", compute_with_longer_window)
    assert not is_attention_correct(ops, 4, 2, 64)


@pytest.mark.skipif(not (torch.cuda.is_available() and find_spec("flashinfer")), reason="needs a GPU and FlashInfer")
@pytest.mark.filterwarnings("ignore")  # The libraries that FlashInfer imports emit warnings.
def test_flashinfer_on_cuda_matches_reference():
    ops = choose_operators("cuda", "bfloat16", "flashinfer")
    with ops.device:
        for sequences in ([(200, 7, 0, 70), (30, 128, 400, 401)], [(5, 7, 300, 332), (150, 128, 120, 190)]):
            actual, expected = run_paged_attention(ops, sequences, (4, 4, 128))
            torch.testing.assert_close(actual.double(), expected, rtol=2e-2, atol=2e-2)
    assert is_attention_correct(ops, 10, 10, 128)


@given(st.lists(draw_sequence(), min_size=1, max_size=4))
def test_flashinfer_metadata_selects_exactly_the_keys_of_each_query(sequences):
    expected_masks, query_ranges = [], []
    for index, (prefix_len, window_size, start, stop) in enumerate(sequences):
        expected_mask = build_reference_mask(stop, prefix_len, window_size)[start:]
        expected_masks.append(expected_mask)
        slots = 1000 * index + expected_mask.any(0).nonzero()[:, 0].int().numpy()  # Encodes sequence and position.
        query_ranges.append(CausalQueryRange(Window(prefix_len, window_size), start, stop, slots))
    metadata = build_flashinfer_metadata(build_attention_metadata(query_ranges, CPU_DEVICE))
    assert metadata.paged_kv_last_page_len.tolist() == [1] * len(query_ranges)
    mask_offset = 0
    for index, expected_mask in enumerate(expected_masks):
        slots = metadata.paged_kv_indices[metadata.paged_kv_indptr[index] : metadata.paged_kv_indptr[index + 1]]
        query_count = int(metadata.qo_indptr.diff()[index])
        key_count = len(slots)
        if metadata.custom_mask is None:
            mask = torch.ones(query_count, key_count, dtype=torch.bool).tril(key_count - query_count)
        else:
            mask = metadata.custom_mask[mask_offset : mask_offset + query_count * key_count].view(
                query_count, key_count
            )
        mask_offset += query_count * key_count
        actual_positions = [(slots[row] - 1000 * index).tolist() for row in mask]
        assert actual_positions == [row.nonzero()[:, 0].tolist() for row in expected_mask]
    assert metadata.custom_mask is None or len(metadata.custom_mask) == mask_offset


@given(st.integers(1, 50), st.sampled_from([None, 1, 8]), st.integers(0, 100))
def test_kv_token_count_is_prefix_plus_at_most_one_window(prefix_len, window_size, generated_count):
    expected = prefix_len + min(generated_count, window_size or generated_count)
    assert Window(prefix_len, window_size).count_kv_tokens(prefix_len + generated_count) == expected


def test_graph_buffers_keep_metadata_addresses_and_padding_rows_are_ignored(ops, assert_close):
    if not ops.supports_cuda_graph:
        pytest.skip("these operators do not support CUDA graphs")
    graph_buffers = CudaGraphBuffers(
        torch.full((CudaGraphBuffers.get_buffer_size(4, 32, 900),), -7, dtype=torch.int32),
        sequence_count=4,
        query_count=32,
        max_query_len=32,
    )
    captured = build_attention_metadata([CausalQueryRange(Window(3, 2), 6, 8, np.arange(6))], ops.device, graph_buffers)
    query_ranges = [
        CausalQueryRange(Window(800, 9), 900, 905, np.arange(1, 814)),
        CausalQueryRange(Window(9, None), 9, 10, np.arange(820, 830)),
    ]
    replayed = build_attention_metadata(query_ranges, ops.device, graph_buffers)
    queries = torch.randn(32, 2, 16).to(ops.dtype)
    assert [(x.data_ptr(), len(x)) for x in captured[:-2]] == [(x.data_ptr(), len(x)) for x in replayed[:-2]]
    kv_cache = torch.randn(2, 900, 2, 16).to(ops.dtype)
    expected_kv_cache = kv_cache.clone()
    expected_kv_cache[0, [809, 810, 811, 812, 813, 829]] = queries[:6]
    ops.store_kv_cache(captured, queries, kv_cache[0])  # A graph replay also reads the views that it captured.
    unpadded_output = ReferenceOperators(ops.device, ops.dtype).compute_attention(
        build_attention_metadata(query_ranges, ops.device), queries[:6], *kv_cache
    )
    assert torch.equal(kv_cache, expected_kv_cache)
    expected_output = torch.cat([unpadded_output, torch.zeros(26, 32)]).double()
    assert_close(ops.compute_attention(captured, queries, *kv_cache), expected_output)


def test_wrong_slot_count_raises_value_error():
    with pytest.raises(ValueError, match=r"attends to 6 keys, but len\(slots\) is 8"):
        build_attention_metadata([CausalQueryRange(Window(3, 2), 6, 8, np.arange(8, dtype=np.int32))], CPU_DEVICE)
