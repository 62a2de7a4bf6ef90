"""Linear layers, experts, norms, RoPE and greedy sampling against a float64 reference."""

import math
import os
import platform
import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from longread_kernels.operators import Activation
from tests.support import REPOSITORY_ROOT

REFERENCE_ACTIVATIONS = {
    Activation.NONE: lambda y: y,
    Activation.GELU: lambda y: y * (1 + (y / 2**0.5).erf()) / 2,
    Activation.QUICK_GELU: lambda y: y / (1 + (-1.702 * y).exp()),
    Activation.GELU_TANH: lambda y: functional.gelu(y, approximate="tanh"),
    Activation.SWIGLU: lambda y: functional.silu(y[:, : y.shape[1] // 2]) * y[:, y.shape[1] // 2 :],
}


@pytest.fixture(autouse=True)
def _fixed_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("activation", REFERENCE_ACTIVATIONS)
@pytest.mark.parametrize(
    ("row_count", "in_features", "out_features"), [(0, 8, 8), (1, 2, 2), (7, 50, 130), (67, 576, 192)]
)
def test_linear_matches_float64(ops, assert_close, activation, row_count, in_features, out_features):
    x = torch.randn(row_count, in_features).to(ops.dtype)
    weight = (torch.randn(out_features, in_features) / in_features**0.5).to(ops.dtype)
    bias = torch.randn(out_features)
    expected = REFERENCE_ACTIVATIONS[activation](x.double() @ weight.double().T + bias)
    layer = ops.create_linear(weight, bias, activation)
    residual = torch.ones(expected.shape)
    layer.add_to_residual(residual, x)
    assert_close(layer(x), expected)
    assert_close(layer.forward_float32(x), expected)
    assert_close(residual, expected + 1)


def test_large_linear_matches_float64(ops, assert_close):
    # 3000 rows select the largest tile, and 300 rows need several groups of the smallest row tiles.
    row_count = 3000 if ops.device.type == "cuda" else 300
    x = torch.randn(row_count, 80).to(ops.dtype)
    weight = (torch.randn(row_count // 3, 80) / 9).to(ops.dtype)
    assert_close(ops.create_linear(weight)(x), x.double() @ weight.double().T)


@pytest.mark.parametrize("row_count", [1, 9, 70, 400])
def test_experts_sum_top_k_and_shared_outputs(ops, assert_close, row_count):
    if row_count > 100 and ops.device.type != "cuda":
        row_count = 33
    gate_up_weight = (torch.randn(7, 44, 40) / 6).to(ops.dtype)
    down_weight = (torch.randn(7, 40, 22) / 5).to(ops.dtype)
    x = torch.randn(row_count, 40).to(ops.dtype)
    router_logits = torch.randn(row_count, 6)
    residual = torch.ones(row_count, 40)
    router_logits[:, 3] = -9  # No row selects this expert.
    intermediate = torch.stack(
        [REFERENCE_ACTIVATIONS[Activation.SWIGLU](x.double() @ weight.double().T) for weight in gate_up_weight], 1
    )
    probabilities = router_logits.double().softmax(1)
    probabilities[probabilities < probabilities.sort(1).values[:, -2:-1]] = 0
    ops.create_experts(gate_up_weight, down_weight, top_k=2).add_to_residual(residual, x, router_logits)
    routing_weights = functional.pad(probabilities, (0, 1), value=1)
    assert_close(residual, 1 + torch.einsum("re,rei,ehi->rh", routing_weights, intermediate, down_weight.double()))


def test_experts_do_not_propagate_nan_to_other_rows(ops):
    experts = ops.create_experts(torch.randn(4, 32, 16), torch.randn(4, 16, 16), top_k=2)
    x = torch.randn(3, 16).to(ops.dtype)
    router_logits = torch.randn(3, 4)
    residual = torch.zeros(3, 16)
    x[1] = router_logits[1] = torch.nan
    experts.add_to_residual(residual, x, router_logits)
    assert residual.isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("in_features", [2, 12288])
def test_linear_does_not_overflow_or_underflow_on_extreme_rows(ops, in_features):
    constant_row = torch.ones(in_features)
    outlier_row = torch.randn(in_features).index_fill(0, torch.tensor(1), 3000)
    x = torch.stack(
        [constant_row, -constant_row, outlier_row, constant_row * 1e-9, outlier_row * 1e6, constant_row * 0]
    )
    x = x.to(ops.dtype)
    expected = x.double() @ x.double().T
    norms = x.double().norm(dim=1)
    error = (ops.create_linear(x).forward_float32(x) - expected).abs()
    assert (error <= 3e-3 * norms[:, None] * norms).all()


@pytest.mark.parametrize(("row_count", "width"), [(1, 5), (3, 576), (300, 50)])
def test_rms_norm_and_layer_norm_match_float64(ops, assert_close, row_count, width):
    x = torch.randn(row_count, width) * 3 + 1
    weight = torch.randn(width)
    layer_norm_bias = torch.randn(width)
    centered = x.double() - x.double().mean(1, keepdim=True)
    for rows, bias in ((x.double(), None), (centered, layer_norm_bias)):
        expected = rows / (rows.square().mean(1, keepdim=True) + 1e-5).sqrt() * weight
        assert_close(ops.apply_norm(x, weight, bias, 1e-5), expected if bias is None else expected + bias)


@pytest.mark.parametrize("head_dim", [2, 22, 64])
def test_rope_matches_complex_multiplication(ops, assert_close, head_dim):
    heads = torch.randn(5, 4, head_dim).to(ops.dtype)
    angles = torch.randn(5, head_dim // 2)
    expected = heads.double().clone()
    rotated = torch.complex(*expected[:, :3].chunk(2, -1)) * (1j * angles.double()).exp()[:, None]
    expected[:, :3] = torch.cat([rotated.real, rotated.imag], -1)
    ops.apply_rope(heads[:, :3], angles.cos(), angles.sin())
    assert_close(heads, expected)


@pytest.mark.parametrize("vocab_size", [3, 1001])
def test_greedy_sampling_returns_first_argmax_and_its_logprob(ops, vocab_size):
    logits = torch.randn(4, vocab_size)
    logits[1, 1:] = 9
    logits[3, 2] = torch.nan
    token_ids, logprobs = ops.sample_greedy(logits)
    assert token_ids[:3].tolist() == [logits[0].argmax(), 1, logits[2].argmax()]
    torch.testing.assert_close(logprobs[:3], logits[:3].log_softmax(1).amax(1))
    assert math.isnan(logprobs[3])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="targets x86 processors")
@pytest.mark.parametrize(("processor_name", "features"), [("haswell", "+avx,+avx2,+fma"), ("x86-64", "+sse2")])
def test_kernels_pass_when_compiled_for_older_processors(processor_name, features, tmp_path):

    overrides = {"NUMBA_CPU_NAME": processor_name, "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "tests/kernels", "-k", "cpu"]
    result = subprocess.run(command, cwd=REPOSITORY_ROOT, env=os.environ | overrides, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
