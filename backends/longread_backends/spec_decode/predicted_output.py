"""Propose draft tokens from a client's predicted output."""

from collections import deque
from collections.abc import Sequence

from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS

_MIN_ANCHOR_TOKEN_COUNT = 8  # A match of this length determines the position in the predicted output.
_SHORT_MATCH_RANGE_TOKENS = 64  # A shorter match must end within this distance after the last anchor.
_MATCH_LENGTHS = (4 * _MIN_ANCHOR_TOKEN_COUNT, _MIN_ANCHOR_TOKEN_COUNT, 4, 2, 1)  # tokens, in the order tried


class PredictedOutputMatcher:
    """Tracks the output's position in the predicted output, and resynchronizes after the two diverge."""

    def __init__(self, predicted_token_ids: Sequence[int]) -> None:
        # One character, chr(token_id), per token, so that searches run in C.
        self._prediction = "".join(map(chr, predicted_token_ids))
        self._anchor_end = 0  # the token index after the last match of at least `_MIN_ANCHOR_TOKEN_COUNT` tokens

    def propose_continuation(self, token_history: str) -> deque[tuple[int, str]]:
        """Return (token id, prediction kind) for the predicted tokens after the longest match of the output's suffix.

        `token_history` has chr(token_id) for each recent output token. The nearest match ahead is preferred.
        """
        if not self._prediction:
            return deque()
        for match_length in _MATCH_LENGTHS:
            suffix = token_history[-match_length:]
            is_anchor = match_length >= _MIN_ANCHOR_TOKEN_COUNT
            search_end = None if is_anchor else self._anchor_end + _SHORT_MATCH_RANGE_TOKENS
            match_start = self._prediction.find(suffix, max(0, self._anchor_end - len(suffix) + 1), search_end)
            if match_start < 0 and is_anchor:
                match_start = self._prediction.rfind(suffix)
            if match_start >= 0:
                match_end = match_start + len(suffix)
                if is_anchor:
                    self._anchor_end = match_end
                token_ids = map(ord, self._prediction[match_end : match_end + MAX_DRAFT_TOKENS])
                return deque(
                    (token_id, "predicted" if context_length >= _MIN_ANCHOR_TOKEN_COUNT else "resumed")
                    for context_length, token_id in enumerate(token_ids, match_length)
                )
        return deque()
