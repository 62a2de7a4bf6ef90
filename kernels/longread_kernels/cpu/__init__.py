"""The CPU implementation of `Operators`, compiled by Numba for the host's instruction set.

No reduction is split by batch size or thread count, so a row's result does not depend on the other rows of its batch.
"""

import numba
import torch
from torch import Tensor

from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.cpu import attention, int8_attention, rowwise
from longread_kernels.cpu.experts import PackedExperts
from longread_kernels.cpu.linear import LinearFormat, PackedLinear
from longread_kernels.cpu.lm_head import Int8LMHead
from longread_kernels.operators import Activation, Experts, Linear, LMHead, Operators


class CpuOperators:
    """`Operators` on Numba kernels, for float32 or bfloat16. The protocol documents each method."""

    name = "Numba"
    supports_cuda_graph = False

    def __init__(self, dtype: torch.dtype, thread_count: int, *, use_int8: bool = False) -> None:
        """Set Numba's thread count for the calling thread to `thread_count`, capped at `NUMBA_NUM_THREADS`.

        `use_int8` runs linear layers, experts, the LM head and non-causal attention in int8. It requires bfloat16.
        """
        self.device = torch.device("cpu")
        self.dtype = dtype
        self._linear_format = LinearFormat(dtype, use_int8)
        self.high_precision: Operators = CpuOperators(dtype, thread_count) if use_int8 else self
        self._worker_count = min(thread_count, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._worker_count)

    def create_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> Linear:
        return PackedLinear(weight[None], bias, activation, self._linear_format, self._worker_count)

    def create_lm_head(self, weight: Tensor) -> LMHead:
        if self._linear_format.use_int8:
            return Int8LMHead(weight, self._worker_count)
        return self.create_linear(weight).forward_float32

    def create_experts(self, gate_up_weight: Tensor, down_weight: Tensor, top_k: int) -> Experts:
        return PackedExperts(gate_up_weight, down_weight, top_k, self._linear_format, self._worker_count)

    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        return rowwise.apply_norm(x, weight, bias, eps, torch.empty_like(x, dtype=self.dtype), self._worker_count)

    def apply_rope(self, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
        rowwise.apply_rope(heads, cos, sin)

    def store_kv_cache(self, metadata: AttentionMetadata, new_kv: Tensor, cache: Tensor) -> None:
        rowwise.store_kv_cache(metadata.slot_mapping, new_kv, cache)

    def compute_attention(self, metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # Only a non-causal batch has an empty `slot_mapping`.
        if self._linear_format.use_int8 and not metadata.slot_mapping.shape[0]:
            return int8_attention.compute_int8_attention(metadata, queries, keys, values, self._worker_count)
        return attention.compute_attention(metadata, queries, keys, values, self._worker_count)

    def compute_grid_attention(self, qkv: Tensor, rel_pos_embeddings: Tensor) -> Tensor:
        return attention.compute_grid_attention(qkv, rel_pos_embeddings, self._worker_count)

    def sample_greedy(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return rowwise.sample_greedy(logits, self._worker_count)
