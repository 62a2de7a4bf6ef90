"""Align generated text with the text that the model is expected to generate."""

import re
import unicodedata
from functools import cached_property

_NON_SPACE_PATTERN = re.compile(r"\S")
# (match length, maximum distance from the previous match) in normalized characters, in the order tried.
_SEARCH_RANGES = ((8, 10**9), (5, 200), (4, 60), (3, 24), (2, 10), (1, 3))
_MIN_BACKWARD_MATCH_LENGTH = 4  # Shorter matches are only searched for ahead.


class TextAligner:
    """Tracks the position of a growing generated text in `expected_text`.

    The comparison ignores whitespace, matches of `ignored_text_pattern` and typographic variants, in which the model
    and the text layer often differ.
    """

    def __init__(self, expected_text: str, ignored_text_pattern: re.Pattern[str]) -> None:
        self.expected_text = expected_text
        self._ignored_text_pattern = ignored_text_pattern
        self._masked_expected = self._mask_ignored_text(expected_text)
        self._normalized_expected = _normalize_characters(self._masked_expected)
        # The end of the last match in each normalized text.
        self._expected_index = 0
        self._generated_index = 0

    def start_next_block(self) -> None:
        """Restart the generated text but keep the expected position, where the next block most likely starts."""
        self._generated_index = 0

    def align_text(self, generated_text: str) -> tuple[str, bool]:
        """Return the part of `expected_text` after `generated_text`, and whether the end of `generated_text` matched.

        `generated_text` is the whole text of the current block so far.
        """
        masked_generated = self._mask_ignored_text(generated_text)
        normalized_generated = _normalize_characters(masked_generated)
        self._advance_match(normalized_generated)
        unmatched_count = len(normalized_generated) - self._generated_index
        is_aligned = not unmatched_count
        index = self._expected_index
        if unmatched_count:
            # Unmatched characters count as substitutions, except for punctuation inserted before a word.
            is_before_word = self._normalized_expected[index : index + 1].isalnum()
            if not is_before_word or normalized_generated[-1].isalnum():
                index = min(index + unmatched_count, len(self._normalized_expected))
        remaining_text = self.expected_text[self._end_offsets[index] :]
        ignored_suffix = generated_text[len(masked_generated.rstrip()) :]
        if remaining_text.startswith(ignored_suffix):
            return remaining_text[len(ignored_suffix) :], is_aligned
        # The model generated other markup than expected, so continue from the next compared character.
        offset = self._end_offsets[index + 1] - 1 if index < len(self._normalized_expected) else len(self.expected_text)
        if self.expected_text[offset - 1 : offset] == " " and not ignored_suffix[-1].isspace():
            offset -= 1
        return self.expected_text[offset:], is_aligned

    @cached_property
    def _end_offsets(self) -> list[int]:
        """Element n is the offset in `expected_text` after its first n normalized characters."""
        return [0, *(match.end() for match in _NON_SPACE_PATTERN.finditer(self._masked_expected))]

    def _mask_ignored_text(self, text: str) -> str:
        """Replace each match of `ignored_text_pattern` with as many spaces, which preserves offsets."""
        return self._ignored_text_pattern.sub(lambda match: " " * len(match[0]), text)

    def _advance_match(self, normalized_generated: str) -> None:
        """Extend the last match over the new characters of `normalized_generated`, and resynchronize on a mismatch."""
        expected = self._normalized_expected
        length = len(normalized_generated)
        expected_index = self._expected_index
        generated_index = min(self._generated_index, length)  # Earlier characters can turn out to be markup.
        while (
            generated_index < length
            and normalized_generated[generated_index] == expected[expected_index : expected_index + 1]
        ):
            expected_index += 1
            generated_index += 1
        self._expected_index = expected_index
        self._generated_index = generated_index
        if generated_index < length:
            self._resynchronize_match(normalized_generated)

    def _resynchronize_match(self, normalized_generated: str) -> None:
        """Move the match to a nearby occurrence of the longest suffix of `normalized_generated`, if there is one."""
        expected = self._normalized_expected
        index = self._expected_index
        unmatched_count = len(normalized_generated) - self._generated_index
        for match_length, max_distance in _SEARCH_RANGES:
            if match_length <= len(normalized_generated):
                suffix = normalized_generated[-match_length:]
                search_end = index + unmatched_count + max_distance
                match_start = expected.find(suffix, max(0, index - match_length + 1), search_end)
                if match_start < 0 and match_length >= _MIN_BACKWARD_MATCH_LENGTH:
                    match_start = expected.rfind(suffix, max(0, index - max_distance), index)
                if match_start >= 0:
                    self._expected_index = match_start + match_length
                    self._generated_index = len(normalized_generated)
                    return


def _normalize_characters(text: str) -> str:
    """Remove whitespace from `text`, and replace each character with the first of its NFKD decomposition."""
    characters = "".join(text.split())
    if characters.isascii():
        return characters
    return "".join(unicodedata.normalize("NFKD", character)[0] for character in characters)
