"""The online softmax update for one block of keys, shared by both attention kernels."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum before the first key. It is finite, so that a fully masked block contributes 0 and not NaN.
INITIAL_ROW_MAX = tl.constexpr(-1e30)


@triton.jit
def update_online_softmax(
    scores: tl.tensor, values: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, accumulator: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `row_max`, `row_sum` and the unnormalized output `accumulator`, updated with one block of keys.

    `scores` is [rows, keys], already multiplied by log2(e), and `values` is [keys, head_dim].
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights = tl.exp2(scores - new_max[:, None])
    rescale_factor = tl.exp2(row_max - new_max)
    accumulator = tl.dot(
        weights.to(values.dtype), values, accumulator * rescale_factor[:, None], input_precision="ieee"
    )
    return new_max, row_sum * rescale_factor + tl.sum(weights, 1), accumulator
