"""The interfaces through which the model runner calls a model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from longread_backends.models.moe import MoEConfig
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import Pixels
from longread_kernels.attention_metadata import AttentionMetadata, build_attention_metadata
from longread_kernels.transfer import copy_to_device
from longread_kernels.window import CausalQueryRange, NonCausalQueryRange

type LayerKVCache = tuple[Tensor, Tensor]  # Keys and values, each [slots, kv_head_count, head_dim].


@dataclass(frozen=True)
class DecoderConfig:
    """The dimensions of a transformer decoder. `moe_config` is None for a dense model."""

    layer_count: int
    hidden_size: int
    intermediate_size: int
    head_count: int
    kv_head_count: int
    head_dim: int
    vocab_size: int
    norm_eps: float
    moe_config: MoEConfig | None = field(default=None, kw_only=True)

    @staticmethod
    def create_multi_head(
        *, layer_count: int, hidden_size: int, intermediate_size: int, head_count: int, vocab_size: int, norm_eps: float
    ) -> "DecoderConfig":
        """Return a multi-head attention config: one KV head per query head, and `hidden_size` split evenly."""
        return DecoderConfig(
            layer_count=layer_count,
            hidden_size=hidden_size,
            intermediate_size=intermediate_size,
            head_count=head_count,
            kv_head_count=head_count,
            head_dim=hidden_size // head_count,
            vocab_size=vocab_size,
            norm_eps=norm_eps,
        )

    @property
    def active_expert_ratio(self) -> float:
        """The fraction of the routed experts that one token activates, or 1.0 for a dense model."""
        return self.moe_config.experts_per_token / self.moe_config.routed_expert_count if self.moe_config else 1.0

    def get_kv_bytes_per_token(self, dtype: torch.dtype) -> int:
        """Return the size of one token's keys and values in `dtype`, summed over all layers."""
        return 2 * self.layer_count * self.kv_head_count * self.head_dim * dtype.itemsize


class ForwardBatch(NamedTuple):
    """The metadata of the tokens in one forward pass."""

    attention_metadata: AttentionMetadata
    query_ranges: Sequence[CausalQueryRange] = ()  # The ranges from which `attention_metadata` was built.
    image_token_indices: Tensor | None = None  # The row indices of the image tokens, or None if there are none.
    slot_table: Tensor | None = None  # The `slot_table` argument of `build_attention_metadata`.

    def rebuild_attention_metadata(
        self, query_ranges: Sequence[CausalQueryRange] | Sequence[NonCausalQueryRange]
    ) -> AttentionMetadata:
        """Build attention metadata for other `query_ranges`, with this batch's device and `slot_table`."""
        device = self.attention_metadata.kv_indices.device
        return build_attention_metadata(query_ranges, device, slot_table=self.slot_table)


class Decoder(Protocol):
    """An autoregressive transformer decoder over a paged KV cache."""

    config: DecoderConfig
    embedding_table: Tensor  # [vocab_size, hidden_size]
    # True if a decode step reads only `ForwardBatch.attention_metadata`, so that a CUDA graph can replay it.
    supports_cuda_graphs: bool = True

    def embed_tokens(self, token_ids: Sequence[int]) -> Tensor:
        """Return the float32 embeddings [tokens, hidden_size]. Raise `BackendError` for an ID out of range."""
        # On a GPU, an out-of-range lookup would fail every request and not only this one.
        if not 0 <= min(token_ids) <= max(token_ids) < len(self.embedding_table):
            raise BackendError(f"Token ids must be from 0 to {len(self.embedding_table) - 1}.")
        return self.embedding_table[copy_to_device(np.array(token_ids), self.embedding_table.device)].float()

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, kv_caches: Sequence[LayerKVCache]) -> None:
        """Run all layers in place on `hidden_states`, [tokens, hidden_size] in float32.

        Each layer stores the tokens' keys and values in its entry of `kv_caches`.
        """

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the float32 logits [tokens, vocabulary] for rows of the `hidden_states` that `forward` produced."""


class MultiModalModel(Protocol):
    """A vision encoder together with the decoder that consumes its embeddings."""

    decoder: Decoder
    image_token_id: int  # The placeholder that an image embedding replaces in a prompt.

    def embed_prompt(
        self, prompt_token_ids: Sequence[int], images: Sequence[Pixels], chunk_size: int
    ) -> Iterator[Tensor]:
        """Yield the prompt's embeddings in order, as float32 tensors of [tokens, hidden_size].

        `images` are encoded lazily. `chunk_size` is a hint for the number of tokens to encode in one batch.
        """


def merge_multimodal_embeddings(
    model: MultiModalModel, prompt_token_ids: Sequence[int], image_token_count: int, image_embeddings: Iterator[Tensor]
) -> Iterator[Tensor]:
    """Yield the embeddings of `prompt_token_ids` in order, taking those of image tokens from `image_embeddings`.

    `image_embeddings` has `image_token_count` rows in total. Raise `BackendError` if the prompt has a different number
    of image tokens, or if a run of image tokens ends in the middle of one of its tensors.
    """
    mismatch_error = BackendError("The prompt's image tokens do not match its images.")
    if prompt_token_ids.count(model.image_token_id) != image_token_count:
        raise mismatch_error
    for is_image, group in groupby(prompt_token_ids, lambda token_id: token_id == model.image_token_id):
        token_ids = list(group)
        if not is_image:
            yield model.decoder.embed_tokens(token_ids)
            continue
        remaining_count = len(token_ids)
        while remaining_count > 0:
            embeddings = next(image_embeddings)
            yield embeddings
            remaining_count -= len(embeddings)
        if remaining_count:
            raise mismatch_error
