"""Detect repetition loops in generated output.

A loop often shifts its boxes or increments a counter, so coordinates and counters are masked before tokens are
compared. Pages also contain real repetition, so the thresholds exceed what fits on a page, and blocks at distinct
positions are never a loop. The detector sees only the tokens, one at a time, so speculative decoding and batching
cannot change where it stops a request.
"""

import re
from collections import deque
from typing import NamedTuple

from longread_backends.protocol.markup import OutputMarkup


class _LoopThreshold(NamedTuple):
    """A loop has `cycle_count` cycles, or at least `_MIN_CYCLE_COUNT` cycles that total `token_count` tokens.

    In both cases it spans at least `_MIN_LOOP_TOKEN_COUNT` tokens.
    """

    cycle_count: int
    token_count: int


_TEXT_LOOP_THRESHOLD = _LoopThreshold(cycle_count=64, token_count=2048)
_TABLE_LOOP_THRESHOLD = _LoopThreshold(cycle_count=100, token_count=4096)
_MIN_CYCLE_COUNT = 4
_MIN_LOOP_TOKEN_COUNT = 512
_PROBE_TOKEN_COUNT = _MIN_LOOP_TOKEN_COUNT * 3 // 4  # the suffix whose previous occurrence gives the period
_MIN_OVERLAPPING_BLOCK_COUNT = 3  # in a loop that contains block headers
_CHECK_INTERVAL_TOKENS = 16
_RECENT_NUMBER_COUNT = 4  # A number is a counter if it is 1 more than one of this many previous numbers.
_MAX_COUNTER_DIGIT_COUNT = 18  # Only this many trailing digits of a number are compared.
_MASK_SYMBOL = "\0"
_DIGIT_PATTERN = re.compile(r"\d")


class RepetitionDetector:
    """Detects a repetition loop at the end of one request's output."""

    def __init__(self, markup: OutputMarkup) -> None:
        self._markup = markup
        # One character, chr(token_id + 1), per token, so that searches run in C. Both strings mask coordinates.
        self._symbols = ""
        self._counter_masked_symbols = ""
        # The output length in tokens after the last table tag, and after the last coordinate.
        self._last_table_tag_end = 0
        self._last_coordinate_end = 0
        self._pending_digits: list[str] = []  # the token texts of a number that may continue
        self._recent_numbers: deque[int] = deque(maxlen=_RECENT_NUMBER_COUNT)

    def detect_repetition(self, token_id: int, token_text: str, page_text: str) -> int | None:
        """Record the next token, and return None unless the output now ends in a loop.

        For a loop, return the number of trailing tokens that repeat earlier ones, which is 0 if a counter has just
        changed. `page_text` is the output since the last page break, including `token_text`.
        """
        symbol = chr(token_id + 1)
        stripped_text = token_text.strip()
        is_number = stripped_text.isdecimal()
        if not is_number:
            self._finish_number()
        header = self._markup.find_partial_header(page_text) if _DIGIT_PATTERN.search(token_text) else None
        if header and header.coordinates:
            symbol = _MASK_SYMBOL
            self._last_coordinate_end = len(self._symbols) + 1
        elif is_number:
            self._pending_digits.append(stripped_text)
        self._symbols += symbol
        self._counter_masked_symbols += symbol
        if token_text in self._markup.table_tags:
            self._last_table_tag_end = len(self._symbols)
        if len(self._symbols) % _CHECK_INTERVAL_TOKENS:
            return None
        period = self._find_loop_period(page_text)
        return None if period is None else self._count_repeated_tokens(period)

    def _finish_number(self) -> None:
        """Parse the pending digits as one number, and mask its tokens if it increments a recent number."""
        if token_count := len(self._pending_digits):
            number = int("".join(self._pending_digits)[-_MAX_COUNTER_DIGIT_COUNT:])
            self._pending_digits = []
            if number - 1 in self._recent_numbers:
                self._counter_masked_symbols = self._counter_masked_symbols[:-token_count] + _MASK_SYMBOL * token_count
            self._recent_numbers.append(number)

    def _find_loop_period(self, page_text: str) -> int | None:
        """Return the period in tokens of the loop at the end of the output, or None if there is no loop."""
        # A short pending number is excluded, because it may still be masked as a counter.
        pending_count = len(self._pending_digits) if len(self._pending_digits) < _CHECK_INTERVAL_TOKENS else 0
        symbols = self._counter_masked_symbols[: len(self._counter_masked_symbols) - pending_count]
        probe = symbols[-_PROBE_TOKEN_COUNT:]
        previous_start = symbols.rfind(probe, 0, -1)
        if previous_start < 0:
            return None
        period = len(symbols) - len(probe) - previous_start
        cycle_start = len(symbols) - period
        cycle_count, token_count = (
            _TABLE_LOOP_THRESHOLD if self._last_table_tag_end > cycle_start else _TEXT_LOOP_THRESHOLD
        )
        long_cycle_length = max(token_count, _MIN_CYCLE_COUNT * period)
        required_length = max(_MIN_LOOP_TOKEN_COUNT, min(cycle_count * period, long_cycle_length))
        if required_length > len(symbols) or not symbols.endswith(symbols[-required_length:-period]):
            return None
        if self._last_coordinate_end > cycle_start:
            block_count = symbols[-required_length:].count(_MASK_SYMBOL) // 4  # A header has four coordinates.
            if self._count_overlapping_blocks(page_text, block_count) < _MIN_OVERLAPPING_BLOCK_COUNT:
                return None
        return period

    def _count_repeated_tokens(self, period: int) -> int:
        """Return how many trailing tokens equal the token `period` positions earlier, ignoring coordinates."""
        pairs = zip(reversed(self._symbols), reversed(self._symbols[:-period]), strict=False)
        mismatch_offsets = (offset for offset, (symbol, earlier_symbol) in enumerate(pairs) if symbol != earlier_symbol)
        return next(mismatch_offsets, len(self._symbols) - period)

    def _count_overlapping_blocks(self, page_text: str, block_count: int) -> int:
        """Return how many of the last `block_count` boxes have no area or are centered in an earlier one of them."""
        boxes = [header.coordinates for header in self._markup.find_headers(page_text, 0)][-block_count:]
        overlapping_count = 0
        for index, (left, top, right, bottom) in enumerate(boxes):
            x, y = (left + right) / 2, (top + bottom) / 2
            if left >= right or top >= bottom or any(x0 < x < x1 and y0 < y < y1 for x0, y0, x1, y1 in boxes[:index]):
                overlapping_count += 1
        return overlapping_count
