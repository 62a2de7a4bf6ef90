"""Selection of the device, dtype and kernels for this machine, and measurement of its free memory."""

import logging
import os
import shutil
from importlib.util import find_spec

import torch

from longread_backends.host_resources import get_free_host_memory_bytes, get_usable_cpu_count
from longread_backends.model_executor.engine_args import AttentionBackendName, DtypeName
from longread_backends.protocol.errors import ModelError
from longread_kernels.cpu import CpuOperators
from longread_kernels.cpu.jit import HAS_AVX2, HAS_INT8
from longread_kernels.operators import Operators
from longread_kernels.reference import ReferenceOperators

_AMPERE_COMPUTE_CAPABILITY = (8, 0)
_HOPPER_FEATURE_MAJOR_VERSIONS = (9, 10)  # Of the compute capability.


def choose_operators(
    device_name: str,
    dtype_name: DtypeName,
    attention_backend: AttentionBackendName = "auto",
    *,
    supports_int8: bool = False,
) -> Operators:
    """Return the fastest kernels for the device, and set PyTorch's current CUDA device or CPU thread count.

    With `supports_int8`, the dtype "auto" selects int8 on a CPU that has instructions for it. Raises ModelError if
    the requested device, dtype or attention backend is unavailable.
    """
    device = _resolve_device(device_name)
    dtype = choose_dtype(device, dtype_name)
    is_ampere_or_later = _is_ampere_or_later(device)
    if dtype_name == "int8" and device.type != "cpu":
        raise ModelError(f"The dtype int8 is for a CPU, and the device is {device}.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    missing_requirement = (
        find_missing_triton_dependency() if is_ampere_or_later else "an NVIDIA GPU of the Ampere generation or later"
    )
    if not missing_requirement:
        return _create_gpu_operators(device, dtype, attention_backend)
    if attention_backend != "auto":
        raise ModelError(f"The attention {attention_backend} needs {missing_requirement}.")
    if device.type != "cpu":
        logging.getLogger(__name__).warning(
            "The fast kernels need %s; using PyTorch's, which are slower", missing_requirement
        )
        return ReferenceOperators(device, dtype)
    torch.set_num_threads(min(torch.get_num_threads(), get_usable_cpu_count()))
    use_int8 = dtype_name == "int8" or (dtype_name == "auto" and HAS_INT8 and supports_int8)
    return CpuOperators(dtype, torch.get_num_threads(), use_int8=use_int8)


def choose_dtype(device: torch.device, dtype_name: DtypeName) -> torch.dtype:
    """Return bfloat16 or float32 for `dtype_name`. With "int8", all but the matrix products use bfloat16.

    "auto" selects bfloat16 only where it is faster: from Ampere on, and on a CPU with AVX2, which computes it natively
    or in 16-bit fixed point. float16 is never used, since these models overflow its range.
    """
    has_fast_bfloat16 = _is_ampere_or_later(device) or (device.type == "cpu" and HAS_AVX2)
    use_bfloat16 = dtype_name in ("int8", "bfloat16") or (dtype_name == "auto" and has_fast_bfloat16)
    return torch.bfloat16 if use_bfloat16 else torch.float32


def describe_operators(ops: Operators) -> str:
    """Return "<device> in <dtype>, with <name> kernels"."""
    dtype_name = str(ops.dtype).removeprefix("torch.") if ops.high_precision is ops else "int8"
    return f"{get_device_name(str(ops.device))} in {dtype_name}, with {ops.name} kernels"


def get_device_name(device: str) -> str:
    """Return a PyTorch device string, followed by the product name if it is a CUDA GPU."""
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.startswith("cuda") else device


def _is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _AMPERE_COMPUTE_CAPABILITY


def find_missing_triton_dependency() -> str | None:
    """Return a phrase that names what Triton kernels need and this machine lacks, or None if nothing is missing."""
    if find_spec("triton") is None:
        return "the package triton"
    return None if "CC" in os.environ or shutil.which("gcc") or shutil.which("clang") else "gcc or clang, for Triton"


def _create_gpu_operators(
    device: torch.device, dtype: torch.dtype, attention_backend: AttentionBackendName
) -> Operators:
    """Return the Triton operators, with FlashInfer's attention only if `attention_backend` names it."""
    from longread_kernels.gpu import TritonOperators
    from longread_kernels.gpu.tiling import GpuProperties

    properties = torch.cuda.get_device_properties(device)
    gpu_properties = GpuProperties(
        properties.multi_processor_count, has_hopper_features=properties.major in _HOPPER_FEATURE_MAJOR_VERSIONS
    )
    if attention_backend != "flashinfer":
        return TritonOperators(device, dtype, gpu_properties)
    if find_spec("flashinfer") is None or dtype != torch.bfloat16:
        raise ModelError("The attention flashinfer needs the package flashinfer-python, and the dtype bfloat16.")
    from longread_kernels.gpu.flashinfer import FlashInferOperators

    return FlashInferOperators(device, dtype, gpu_properties)


def _resolve_device(device_name: str) -> torch.device:
    """Return the device, after checking that it can hold a tensor. "auto" is the available accelerator, or the CPU."""
    if device_name == "auto":
        device_name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        probe = torch.zeros(1, device=device_name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ModelError(f"PyTorch cannot use the device {device_name} on this machine.") from error
    return probe.device


def get_free_memory_bytes(device: torch.device) -> int:
    """Return the free memory of a CUDA `device`, or of the host for any other."""
    if device.type != "cuda":
        return get_free_host_memory_bytes()
    torch.cuda.empty_cache()  # Release the memory that weight loading left in the allocator's cache.
    return torch.cuda.mem_get_info(device)[0]
