"""Compile, without a GPU, each Triton kernel at the real models' shapes, and check its shared memory use.

Run as a script with a compute capability (80 or 90). It prints the name, cubin size and shared memory of each launch.
"""

import sys

import numpy as np
import torch
import triton

from longread_kernels.attention_metadata import build_attention_metadata
from longread_kernels.gpu import TritonOperators
from longread_kernels.gpu.tiling import GpuProperties
from longread_kernels.operators import Activation
from longread_kernels.window import CausalQueryRange, NonCausalQueryRange, Window
from tests.support.absent_gpu import install_stub_driver

META_DEVICE = torch.device("meta")
# By compute capability: the minimum among all GPUs that use the same tile configurations.
MAX_SHARED_MEMORY_BYTES = {80: 99 * 1024, 90: 227 * 1024}


def create_bfloat16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device=META_DEVICE)


def create_float32(*shape):
    return torch.empty(shape, dtype=torch.float32, device=META_DEVICE)


def launch_all_kernels(ops):
    for row_count, activation in ((16, Activation.SWIGLU), (200, Activation.QUICK_GELU), (8192, Activation.GELU)):
        layer = ops.create_linear(create_bfloat16(3072, 768), create_bfloat16(3072), activation)
        layer(create_bfloat16(row_count, 768))
    ops.create_linear(create_bfloat16(768, 768)).add_to_residual(create_float32(8192, 768), create_bfloat16(8192, 768))
    experts = ops.create_experts(create_bfloat16(66, 1792, 1280), create_bfloat16(66, 1280, 896), 6)
    for row_count in (32, 512, 4096):
        router_logits = create_float32(row_count, 64)
        experts.add_to_residual(create_float32(row_count, 1280), create_bfloat16(row_count, 1280), router_logits)
    for row_count in (32, 4096):
        query_range = CausalQueryRange(Window(4096, 128), 4096 - row_count, 4096, np.arange(4096))
        metadata = build_attention_metadata([query_range], META_DEVICE)
        heads = create_bfloat16(row_count, 10, 128)
        cache = create_bfloat16(4096, 10, 128)
        ops.store_kv_cache(metadata, heads, cache)
        ops.compute_attention(metadata, heads, cache, cache)
    encoder_metadata = build_attention_metadata([NonCausalQueryRange(257, np.arange(257))], META_DEVICE)
    ops.compute_attention(encoder_metadata, *create_bfloat16(257, 3, 16, 64).unbind(1))
    for grid_size in (14, 40, 64):
        qkv = create_bfloat16(1, grid_size * grid_size, 3, 12, 64)
        ops.compute_grid_attention(qkv, create_bfloat16(2, 2 * grid_size - 1, 64))
    row = create_float32(1280)
    ops.apply_norm(row[None], row, row, 1e-6)
    ops.apply_rope(create_bfloat16(1, 20, 128), row[None, :64], row[None, :64])
    ops.sample_greedy(create_float32(1, 129280))


def main(compute_capability):
    def create_compile_only_launcher(kernel, grid):
        def compile_kernel(*args, **options):
            compiled = kernel.warmup(*args, grid=grid, **options)
            shared_bytes = compiled.metadata.shared
            limit_bytes = MAX_SHARED_MEMORY_BYTES[compute_capability]
            assert shared_bytes <= limit_bytes, (
                f"{compiled.name} needs {shared_bytes} bytes of shared memory; the limit is {limit_bytes}."
            )
            print(compiled.name, len(compiled.asm["cubin"]), shared_bytes)

        return compile_kernel

    install_stub_driver(compute_capability)
    triton.JITFunction.__getitem__ = create_compile_only_launcher
    gpu = GpuProperties(132, has_hopper_features=compute_capability == 90)
    launch_all_kernels(TritonOperators(META_DEVICE, torch.bfloat16, gpu))


if __name__ == "__main__":
    main(int(sys.argv[1]))
