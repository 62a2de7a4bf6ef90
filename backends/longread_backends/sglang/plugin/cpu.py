"""A stub for `sgl_kernel`. Its published build loads only with a CUDA driver, but SGLang imports it on a CPU too."""

import ctypes
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import NoReturn

import torch
from torch import Tensor

_KERNEL_PACKAGE = "sgl_kernel"


def copy_all_layer_kv_cache_cpu(
    buffer_addresses: Tensor, strides: Tensor, target_slots: Tensor, source_slots: Tensor
) -> None:
    """Copy `source_slots` to `target_slots` within each KV buffer. `strides` has each buffer's bytes per slot."""
    slot_count = 1 + max([-1, *target_slots.tolist(), *source_slots.tolist()])
    if not slot_count:
        return
    for address, stride in zip(buffer_addresses.tolist(), strides.tolist(), strict=True):
        memory = (ctypes.c_uint8 * (slot_count * stride)).from_address(address)
        buffer = torch.frombuffer(memory, dtype=torch.uint8).view(slot_count, stride)
        buffer[target_slots] = buffer[source_slots]


class _SglKernelStub(ModuleType):
    """A module in which every function raises when called, except `copy_all_layer_kv_cache_cpu`.

    With the rswa backend SGLang calls no other, since Longread's kernels run the model.
    """

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)

        def raise_unavailable(*_: object, **__: object) -> NoReturn:
            raise RuntimeError(f"This build of SGLang has no {self.__name__}.{name} for a CPU.")

        return copy_all_layer_kv_cache_cpu if name == copy_all_layer_kv_cache_cpu.__name__ else raise_unavailable


def install_sgl_kernel_stub() -> None:
    """Put stubs for `sgl_kernel` in `sys.modules`, unless the installed build can be imported."""
    try:
        import_module(_KERNEL_PACKAGE)
    except ImportError:
        for module_name in (_KERNEL_PACKAGE, f"{_KERNEL_PACKAGE}.kvcacheio"):
            sys.modules[module_name] = _SglKernelStub(module_name)
