"""The KV cache tensors, as the model runner sees them under either scheduler."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class KVCache(NamedTuple):
    """The KV tensors of all layers, and the bounds on one batch that size the CUDA graph buffers."""

    layers: Sequence[tuple[Tensor, Tensor]]  # Keys and values, each [slots, kv_head_count, head_dim].
    max_sequence_count: int  # In one batch.
    max_kv_token_count: int  # The total that the sequences of one batch attend to.
    slot_table: Tensor | None = None  # If set, a query range's `slots` are indices into this flat table of slots.
