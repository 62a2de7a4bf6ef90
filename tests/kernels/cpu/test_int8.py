"""The CPU's int8 kernels against a float64 reference. Errors are relative to the norm of the expected result."""

import numpy as np
import pytest
import torch

from longread_kernels.attention_metadata import build_attention_metadata
from longread_kernels.cpu import CpuOperators
from longread_kernels.operators import Activation
from longread_kernels.window import NonCausalQueryRange, build_image_query_ranges
from tests.kernels.test_attention import CPU_DEVICE, compute_reference_attention
from tests.kernels.test_operators import REFERENCE_ACTIVATIONS


@pytest.fixture
def int8_ops():
    torch.manual_seed(0)
    return CpuOperators(torch.bfloat16, 2, use_int8=True)


def create_random_bfloat16(*shape):
    return torch.randn(shape).bfloat16()


def compute_relative_error(actual, expected):
    return (actual.double() - expected).norm() / expected.norm()


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.SWIGLU])
@pytest.mark.parametrize(("row_count", "in_features", "out_features"), [(7, 50, 130), (67, 576, 192), (3, 3072, 64)])
def test_cpu_linear_error_is_below_two_percent(int8_ops, activation, row_count, in_features, out_features):
    x = create_random_bfloat16(row_count, in_features)
    weight = create_random_bfloat16(out_features, in_features) / in_features**0.5
    bias = torch.randn(out_features)
    expected = REFERENCE_ACTIVATIONS[activation](x.double() @ weight.double().T + bias)
    layer = int8_ops.create_linear(weight, bias, activation)
    residual = torch.ones(expected.shape)
    layer.add_to_residual(residual, x)
    outputs = layer(x), layer.forward_float32(x), residual - 1
    assert max(compute_relative_error(actual, expected) for actual in outputs) < 0.02


@pytest.mark.parametrize(("distribution", "max_error"), [("outlier", 0.025), ("nonzero_mean", 0.05)])
def test_cpu_hadamard_rotation_preserves_precision_of_small_values(int8_ops, distribution, max_error):
    """Without the rotation, "outlier" has 7% error. Without its pseudorandom signs, "nonzero_mean" has as much."""
    x = create_random_bfloat16(8, 768)
    weight = create_random_bfloat16(256, 768)
    if distribution == "outlier":
        x[:, 5] = 30
        weight[:, 5] = 0
    else:
        x = x + 4
        weight = (weight.float() - weight.float().mean(1, keepdim=True)).bfloat16()
    actual = int8_ops.create_linear(weight).forward_float32(x)
    assert compute_relative_error(actual, x.double() @ weight.double().T) < max_error


def test_cpu_linear_is_batch_invariant_and_keeps_nan_in_its_row(int8_ops):
    x = create_random_bfloat16(20, 100)
    layer = int8_ops.create_linear(create_random_bfloat16(70, 100))
    x[3, 9] = torch.nan
    x[4] = 0
    batched = layer.forward_float32(x)
    unbatched = torch.cat([layer.forward_float32(row[None]) for row in x])
    torch.testing.assert_close(batched, unbatched, rtol=0, atol=0, equal_nan=True)
    assert batched.isnan().all(1).nonzero().tolist() == [[3]]
    assert not batched[4].any()


def test_cpu_linear_propagates_nan_weight_to_its_output_feature(int8_ops):
    weight = create_random_bfloat16(3, 100)
    weight[1, 0] = torch.nan
    output = int8_ops.create_linear(weight).forward_float32(create_random_bfloat16(1, 100))
    assert output.isnan().tolist() == [[False, True, False]]


@pytest.mark.parametrize("vocab_size", [5, 1001])
def test_cpu_lm_head_argmax_is_exact_for_near_ties(int8_ops, vocab_size):
    x = create_random_bfloat16(200, 96)
    weight = (torch.randn(96) + 0.02 * torch.randn(vocab_size, 96)).bfloat16()
    expected_logits, expected_token_ids = (x.double() @ weight.double().T).max(1)
    actual = int8_ops.create_lm_head(weight)(x).max(1)
    assert not torch.equal(int8_ops.create_linear(weight).forward_float32(x).argmax(1), expected_token_ids)
    assert torch.equal(actual.indices, expected_token_ids)
    torch.testing.assert_close(actual.values.double(), expected_logits, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("query_count", "key_count"), [(1, 1), (5, 300), (130, 129)])
@pytest.mark.parametrize(("head_count", "kv_head_count", "head_dim"), [(4, 4, 64), (6, 2, 22), (2, 2, 96)])
def test_cpu_non_causal_range_attends_to_all_its_slots(
    int8_ops, query_count, key_count, head_count, kv_head_count, head_dim
):
    q = create_random_bfloat16(query_count, head_count, head_dim)
    k, v = create_random_bfloat16(2, 2 * key_count, kv_head_count, head_dim)
    k[1::2] = v[1::2] = torch.nan
    even_slots = np.arange(0, 2 * key_count, 2, dtype=np.int32)
    metadata = build_attention_metadata([NonCausalQueryRange(query_count, even_slots)], CPU_DEVICE)
    expected = compute_reference_attention(q, k[::2], v[::2], torch.ones(query_count, key_count, dtype=torch.bool))
    assert compute_relative_error(int8_ops.compute_attention(metadata, q, k, v), expected) < 0.02


def test_cpu_image_attention_is_independent_of_batch_and_thread_count(int8_ops):
    qkv = create_random_bfloat16(3, 3 * 70, 5, 64)
    unbatched = [
        int8_ops.compute_attention(build_attention_metadata(build_image_query_ranges(1, 70), CPU_DEVICE), *image_qkv)
        for image_qkv in qkv.split(70, 1)
    ]
    batched = CpuOperators(torch.bfloat16, 1, use_int8=True).compute_attention(
        build_attention_metadata(build_image_query_ranges(3, 70), CPU_DEVICE), *qkv
    )
    assert torch.equal(batched, torch.cat(unbatched))


def test_cpu_attention_does_not_round_long_tail_of_small_weights_to_zero(int8_ops):
    """Each of the other keys has a thousandth of the first key's weight, and their total equals it."""
    q = torch.ones(1, 1, 64).bfloat16()
    k = create_random_bfloat16(1024, 1, 64) * 0.1
    v = torch.ones(1024, 1, 64).bfloat16()
    k[0] = 0.86
    v[0] = 0
    metadata = build_attention_metadata([NonCausalQueryRange(1, np.arange(1024, dtype=np.int32))], CPU_DEVICE)
    expected = compute_reference_attention(q, k, v, torch.ones(1, 1024, dtype=torch.bool))
    assert compute_relative_error(int8_ops.compute_attention(metadata, q, k, v), expected) < 0.1
