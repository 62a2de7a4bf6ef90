"""The reference operators, in plain PyTorch for any device. Every optimized implementation must agree with these."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.operators import Activation, Experts, Linear, LMHead


@dataclass(frozen=True)
class ReferenceLinear:
    """The PyTorch implementation of `Linear`. It computes in the weight's dtype, even in `forward_float32`."""

    weight: Tensor
    bias: Tensor | None
    activation: Activation

    def __call__(self, x: Tensor) -> Tensor:
        y = functional.linear(x, self.weight, self.bias)
        match self.activation:
            case Activation.GELU:
                return functional.gelu(y)
            case Activation.GELU_TANH:
                return functional.gelu(y, approximate="tanh")
            case Activation.QUICK_GELU:
                return y * (1.702 * y).sigmoid()
            case Activation.SWIGLU:
                gate, up = y.chunk(2, dim=-1)
                return functional.silu(gate) * up
        return y

    def forward_float32(self, x: Tensor) -> Tensor:
        return self(x).float()

    def add_to_residual(self, residual: Tensor, x: Tensor) -> None:
        residual += self(x)


def route_tokens(router_logits: Tensor, top_k: int, expert_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Assign each row to its `top_k` routed experts and to all shared experts, and sort the pairs by expert.

    Return each (row, expert) pair's row index, [pair_count], and routing weight, [pair_count, 1], and each expert's
    number of pairs, [expert_count]. Experts that have no column in `router_logits` are shared, with a weight of 1.
    """
    row_count, routed_expert_count = router_logits.shape
    routing_weights, routed_ids = router_logits.softmax(-1).topk(top_k)
    shared_ids = torch.arange(routed_expert_count, expert_count, device=router_logits.device).expand(row_count, -1)
    expert_ids = torch.cat([routed_ids, shared_ids], 1)
    routing_weights = functional.pad(routing_weights, (0, expert_count - routed_expert_count), value=1.0)
    pair_indices = expert_ids.flatten().argsort(stable=True)
    row_indices = pair_indices // expert_ids.shape[1]
    sorted_weights = routing_weights.flatten()[pair_indices, None]
    return row_indices, sorted_weights, expert_ids.flatten().bincount(minlength=expert_count)


@dataclass(frozen=True)
class ReferenceExperts:
    """The PyTorch implementation of `Experts`, which runs one expert at a time."""

    expert_layers: list[tuple[Linear, Linear]]  # Each expert's gate and up projection, and its down projection.
    top_k: int

    def add_to_residual(self, residual: Tensor, x: Tensor, router_logits: Tensor) -> None:
        row_indices, routing_weights, row_counts = route_tokens(router_logits, self.top_k, len(self.expert_layers))
        split_sizes = row_counts.tolist()
        for (gate_up, down), expert_rows, expert_weights in zip(
            self.expert_layers, row_indices.split(split_sizes), routing_weights.split(split_sizes), strict=True
        ):
            if len(expert_rows):
                residual.index_add_(0, expert_rows, down.forward_float32(gate_up(x[expert_rows])) * expert_weights)


def compute_rel_pos_terms(queries: Tensor, rel_pos_embeddings: Tensor) -> Tensor:
    """Return the dot products of `queries`, [..., head_dim], with `rel_pos_embeddings`, as [..., 4 * grid_size].

    The last dimension has the `2 * grid_size - 1` vertical terms, a zero, the horizontal terms, and another zero.
    """
    return functional.linear(queries.contiguous(), functional.pad(rel_pos_embeddings, (0, 0, 0, 1)).flatten(0, 1))


@dataclass
class ReferenceOperators:
    """`Operators` in plain PyTorch, with attention in float32. The protocol documents each method."""

    device: torch.device
    dtype: torch.dtype
    name = "PyTorch"
    supports_cuda_graph = False

    @property
    def high_precision(self) -> Self:
        return self

    def create_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> Linear:
        device_bias = None if bias is None else bias.to(self.device, self.dtype)
        return ReferenceLinear(weight.to(self.device, self.dtype), device_bias, activation)

    def create_lm_head(self, weight: Tensor) -> LMHead:
        return self.create_linear(weight).forward_float32

    def create_experts(self, gate_up_weight: Tensor, down_weight: Tensor, top_k: int) -> Experts:
        expert_layers = [
            (self.create_linear(gate_up, None, Activation.SWIGLU), self.create_linear(down))
            for gate_up, down in zip(gate_up_weight, down_weight, strict=True)
        ]
        return ReferenceExperts(expert_layers, top_k)

    def apply_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if bias is None:
            return functional.rms_norm(x, weight.shape, weight, eps).to(self.dtype)
        return functional.layer_norm(x, weight.shape, weight, bias, eps).to(self.dtype)

    def apply_rope(self, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
        first_half, second_half = heads.float().chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        heads.copy_(torch.cat([first_half * cos - second_half * sin, second_half * cos + first_half * sin], dim=-1))

    def store_kv_cache(self, metadata: AttentionMetadata, new_kv: Tensor, cache: Tensor) -> None:
        cache[metadata.slot_mapping] = new_kv

    def compute_attention(self, metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        out = torch.empty_like(queries, memory_format=torch.contiguous_format)
        sequences = zip(
            pairwise(metadata.qo_indptr.tolist()),
            pairwise(metadata.kv_indptr.tolist()),
            metadata.prefix_lens,
            strict=True,
        )
        for (query_start, query_stop), (key_start, key_stop), prefix_len in sequences:
            rows = slice(query_start, query_stop)
            slots = metadata.kv_indices[key_start:key_stop]
            key_indices = torch.arange(len(slots), device=self.device)
            has_left_window = (key_indices >= prefix_len) & (key_indices < metadata.window_starts[rows, None])
            mask = (key_indices < metadata.kv_ends[rows, None]) & ~has_left_window
            q, k, v = (x.float().transpose(0, 1)[None] for x in (queries[rows], keys[slots], values[slots]))
            sequence_out = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            out[rows] = sequence_out[0].transpose(0, 1)
        return out.flatten(1)

    def compute_grid_attention(self, qkv: Tensor, rel_pos_embeddings: Tensor) -> Tensor:
        grid_size = (rel_pos_embeddings.shape[1] + 1) // 2
        coordinates = torch.arange(grid_size, device=self.device)
        offset_indices = coordinates[:, None] - coordinates + grid_size - 1
        # Each is [query coordinate, key coordinate, head_dim].
        vertical_embeddings, horizontal_embeddings = rel_pos_embeddings.float()[:, offset_indices]
        head_outputs = []
        for queries, keys, values in qkv.float().permute(3, 2, 0, 1, 4):  # One head at a time, as the bias is large.
            query_grid = queries.unflatten(1, (grid_size, grid_size))
            vertical_bias = torch.einsum("nyxd,ykd->nyxk", query_grid, vertical_embeddings)
            horizontal_bias = torch.einsum("nyxd,xkd->nyxk", query_grid, horizontal_embeddings)
            bias = (vertical_bias[..., None] + horizontal_bias[..., None, :]).reshape(-1, grid_size**2, grid_size**2)
            head_outputs.append(functional.scaled_dot_product_attention(queries, keys, values, bias))
        return torch.cat(head_outputs, -1).to(self.dtype)

    def sample_greedy(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        max_logits, token_ids = logits.max(dim=-1)
        return token_ids, max_logits - logits.logsumexp(dim=-1)
