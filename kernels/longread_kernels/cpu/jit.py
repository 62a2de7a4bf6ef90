"""Numba compilation decorators, CPU feature flags and the calling convention of the CPU kernels.

A kernel takes `dtype_tag`, a scalar whose type selects the working dtype (uint16 represents bfloat16), and
`packed_args`, a tuple of integers: addresses, sizes and strides. A kernel cannot validate raw addresses, so its Python
launcher checks shapes, dtypes and strides.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numba.core.registry import cpu_target

type DtypeTag = np.int8 | np.uint16 | np.float32
type WorkerIndex = np.int64  # A `prange` index is unsigned, and Numba promotes unsigned + signed to float.

DTYPE_TAGS: dict[torch.dtype, DtypeTag] = {torch.bfloat16: np.uint16(0), torch.float32: np.float32(0)}

_CPU_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_AVX2 = "+avx2" in _CPU_FEATURES
HAS_AVX512 = "+avx512bw" in _CPU_FEATURES
HAS_INT8 = "+avx512vnni" in _CPU_FEATURES
HAS_BFLOAT16 = "+avx512bf16" in _CPU_FEATURES

_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


def compile_helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` for calls from other compiled functions only. It has no wrapper for calls from Python."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}
    compiled: Function = numba.njit(**options)(function)
    return compiled


def compile_serial_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` as a single-threaded entry point that releases the GIL, cached on disk per CPU and dtype."""
    return _compile_with_disk_cache(function, parallel=False)


def compile_parallel_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` like `compile_serial_kernel`, and run its `prange` loops on Numba's threads."""
    return _compile_with_disk_cache(function, parallel=True)


def _compile_with_disk_cache[Function: Callable[..., Any]](function: Function, *, parallel: bool) -> Function:
    # Numba invalidates a cache entry when the function's own file changes, but not when a helper's file does.
    # The name is part of the cache key, so append a hash of all the sources in this package.
    function.__qualname__ += _SOURCE_HASH.hexdigest()[:12]
    compiled: Function = numba.njit(parallel=parallel, cache=True, nogil=True)(function)
    return compiled


@compile_helper
def get_worker_range(item_count: int, worker_index: WorkerIndex, worker_count: int) -> tuple[int, int]:
    """Return the start and exclusive stop of one worker's part when `item_count` items are split evenly."""
    return item_count * int(worker_index) // worker_count, item_count * (int(worker_index) + 1) // worker_count


@compile_helper
def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple
