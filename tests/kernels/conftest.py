"""Fixtures that run a kernel test on every `Operators` implementation that this machine supports."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch

from longread_backends.model_executor.hardware import choose_operators
from longread_kernels.cpu import CpuOperators
from longread_kernels.reference import ReferenceOperators

# Triton either compiles or interprets kernels for the whole process. Its interpreter does not support bfloat16.
if torch.cuda.is_available():
    TRITON_VARIANTS = ["cuda-float32", "cuda-bfloat16"]
elif find_spec("triton"):
    TRITON_VARIANTS = ["interpreted"]
else:
    TRITON_VARIANTS = []


@pytest.fixture(scope="session", params=["reference", "cpu-float32", "cpu-bfloat16", *TRITON_VARIANTS])
def session_ops(request):
    implementation, _, dtype_name = request.param.partition("-")
    if implementation == "reference":
        return ReferenceOperators(torch.device("cpu"), torch.float32)
    if implementation == "interpreted":
        from longread_kernels.gpu import TritonOperators
        from longread_kernels.gpu.tiling import GpuProperties

        return TritonOperators(
            torch.device("cpu"), torch.float32, GpuProperties(multiprocessor_count=8, has_hopper_features=False)
        )
    if implementation == "cuda":
        return choose_operators("cuda", dtype_name, "triton")
    return CpuOperators(getattr(torch, dtype_name), 2)


@pytest.fixture
def ops(session_ops):
    """The operators under test. Their device is torch's default device during the test."""
    with session_ops.device, np.errstate(invalid="ignore", over="ignore"):  # Triton's interpreter computes with NumPy.
        yield session_ops


@pytest.fixture
def assert_close(ops):
    """A function that asserts that `actual` equals the float64 `expected`, within a few roundings of `ops.dtype`."""
    tolerance = 2e-5 if ops.dtype == torch.float32 else 2e-2
    return lambda actual, expected: torch.testing.assert_close(
        actual.double(), expected, rtol=tolerance, atol=tolerance
    )
