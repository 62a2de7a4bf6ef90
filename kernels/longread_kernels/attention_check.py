"""A startup check of an attention implementation against the reference, on the serving device and head shapes."""

from functools import partial

import numpy as np
import torch

from longread_kernels.attention_metadata import build_attention_metadata
from longread_kernels.operators import Operators
from longread_kernels.reference import ReferenceOperators
from longread_kernels.window import CausalQueryRange, Window

_SLOT_COUNT = 512
_TOLERANCE = 0.03  # Both relative and absolute.


def is_attention_correct(ops: Operators, head_count: int, kv_head_count: int, head_dim: int) -> bool:
    """Return whether `ops.compute_attention` matches the reference on seeded random decode, prefill and draft batches.

    The windows have only 4 positions, so attending to one key too many or too few is far outside the tolerance.
    """
    slots = np.random.default_rng(0).permutation(_SLOT_COUNT).astype(np.int32)
    rng = torch.Generator(ops.device).manual_seed(0)
    create_random_tensor = partial(torch.randn, generator=rng, device=ops.device, dtype=ops.dtype)
    decode_range = CausalQueryRange(Window(300, 4), 900, 901, slots[:304])
    prefill_range = CausalQueryRange(Window(60, 4), 3, 20, slots[304:324])
    draft_range = CausalQueryRange(Window(2, 4), 50, 70, slots[324:349])
    keys, values = create_random_tensor(2, kv_head_count, _SLOT_COUNT, head_dim).transpose(1, 2)
    for query_ranges in ([decode_range, prefill_range], [draft_range, decode_range]):
        metadata = build_attention_metadata(query_ranges, ops.device)
        queries = create_random_tensor(len(metadata.kv_ends), head_count, head_dim)
        expected = ReferenceOperators(ops.device, ops.dtype).compute_attention(metadata, queries, keys, values)
        actual = ops.compute_attention(metadata, queries, keys, values)
        if not torch.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE):
            return False
    return True
