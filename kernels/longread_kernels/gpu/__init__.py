"""The CUDA implementation of `Operators`, in Triton. No operator synchronizes with the device."""

import os
from typing import Self

import torch
from torch import Tensor

from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.gpu import attention, grid_attention, rowwise
from longread_kernels.gpu.experts import GroupedExperts
from longread_kernels.gpu.linear import FusedLinear
from longread_kernels.gpu.tiling import GpuProperties
from longread_kernels.operators import Activation, Experts, Linear, LMHead


class TritonOperators:
    """`Operators` on Triton kernels. The protocol documents each method."""

    name = "Triton"
    supports_cuda_graph = True

    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: GpuProperties) -> None:
        self.device = device
        self.dtype = dtype
        self._gpu = gpu
        # The kernels are tuned with fused multiply-adds. If this is unset, Triton 3.9 warns and 3.10 disables them.
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

    @property
    def high_precision(self) -> Self:
        return self

    def create_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> Linear:
        device_bias = None if bias is None else bias.to(self.device, torch.float32)
        return FusedLinear(self._gpu, weight.to(self.device, self.dtype), device_bias, activation)

    def create_lm_head(self, weight: Tensor) -> LMHead:
        return self.create_linear(weight).forward_float32

    def create_experts(self, gate_up_weight: Tensor, down_weight: Tensor, top_k: int) -> Experts:
        return GroupedExperts(
            self._gpu, gate_up_weight.to(self.device, self.dtype), down_weight.to(self.device, self.dtype), top_k
        )

    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        return rowwise.apply_norm(x, weight, bias, eps, torch.empty_like(x, dtype=self.dtype))

    def apply_rope(self, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
        rowwise.apply_rope(heads, cos, sin)

    def store_kv_cache(self, metadata: AttentionMetadata, new_kv: Tensor, cache: Tensor) -> None:
        rowwise.store_kv_cache(metadata, new_kv, cache)

    def compute_attention(self, metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return attention.compute_attention(metadata, queries, keys, values, self._gpu)

    def compute_grid_attention(self, qkv: Tensor, rel_pos_embeddings: Tensor) -> Tensor:
        return grid_attention.compute_grid_attention(qkv, rel_pos_embeddings)

    def sample_greedy(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return rowwise.sample_greedy(logits)
