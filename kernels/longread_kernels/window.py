"""The definition of reference sliding window attention (R-SWA) that all schedulers and kernels use."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Window:
    """The R-SWA mask of one sequence.

    A token attends causally to the first `prefix_len` positions, which are never evicted, and to the latest `size`
    generated positions, including its own. If `size` is None, it attends to all earlier positions.
    """

    prefix_len: int
    size: int | None

    def get_window_start(self, position: int) -> int:
        """Return the start of the window of the token at `position`. The start is never less than `prefix_len`."""
        return self.prefix_len if self.size is None else max(self.prefix_len, position - self.size + 1)

    def count_kv_tokens(self, sequence_len: int) -> int:
        """Return the KV entries that a sequence of `sequence_len` tokens keeps: its prefix and at most `size` more."""
        return sequence_len - (self.get_window_start(sequence_len - 1) - self.prefix_len)


@dataclass(frozen=True, slots=True)
class CausalQueryRange:
    """The queries at positions [start, stop) of one sequence: a prefill chunk, one decode token, or a draft to verify.

    `slots` has the KV cache slot of every key that these queries attend to, in order of position: the prefix positions
    below `stop`, then the generated positions from `window.get_window_start(start)` to `stop`. The last `stop - start`
    slots receive the keys and values of the range itself.
    """

    window: Window
    start: int
    stop: int
    slots: NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class NonCausalQueryRange:
    """Queries that attend to all of `slots` and write no KV entries: cross-attention or an encoder's self-attention."""

    query_count: int
    slots: NDArray[np.int32]


def build_image_query_ranges(image_count: int, tokens_per_image: int) -> list[NonCausalQueryRange]:
    """Return one range per image of an encoder batch, so that each token attends to all tokens of its own image."""
    slots = np.arange(image_count * tokens_per_image, dtype=np.int32).reshape(image_count, tokens_per_image)
    return [NonCausalQueryRange(tokens_per_image, image_slots) for image_slots in slots]
