"""Selection of the device and the dtype."""

import pytest
import torch

from longread_backends.model_executor import hardware
from longread_backends.protocol.errors import ModelError


@pytest.mark.parametrize(("has_avx2", "expected_dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_dtype_is_bfloat16_only_with_avx2(monkeypatch, has_avx2, expected_dtype):
    monkeypatch.setattr(hardware, "HAS_AVX2", has_avx2)
    assert hardware.choose_operators("cpu", "auto").dtype == expected_dtype


@pytest.mark.parametrize(
    ("dtype_name", "has_int8", "supports_int8", "expects_int8"),
    [
        ("auto", True, True, True),
        ("auto", True, False, False),
        ("auto", False, True, False),
        ("bfloat16", True, True, False),
        ("int8", False, False, True),
    ],
)
def test_int8_is_chosen_on_request_or_when_cpu_and_model_support_it(
    monkeypatch, dtype_name, has_int8, supports_int8, expects_int8
):
    monkeypatch.setattr(hardware, "HAS_INT8", has_int8)
    monkeypatch.setattr(hardware, "HAS_AVX2", True)
    ops = hardware.choose_operators("cpu", dtype_name, supports_int8=supports_int8)
    assert ("in int8" in hardware.describe_operators(ops)) == expects_int8


@pytest.mark.parametrize("device_name", ["gpu", "cuda:99", "meta"])
def test_unusable_device_is_named_in_error(device_name):
    with pytest.raises(ModelError, match=f"cannot use the device {device_name}"):
        hardware.choose_operators(device_name, "auto")
