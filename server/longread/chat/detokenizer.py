"""Incrementally detokenize chat output, up to the first stop string."""

from collections.abc import Set

from tokenizers import Tokenizer

from longread.chat.request import ChatInput
from longread_backends.sampling.detokenizer import IncrementalDetokenizer


class ChatDetokenizer:
    """A streaming detokenizer that buffers incomplete characters and any suffix that may begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, chat_input: ChatInput, skipped_token_ids: Set[int]) -> None:
        self._detokenizer = IncrementalDetokenizer(tokenizer)
        self._skipped_token_ids = skipped_token_ids
        self._stop_strings = chat_input.sampling_params.stop_strings
        self._include_stop_string = chat_input.include_stop_str_in_output
        self._buffered_text = ""
        self.matched_stop_text: str | None = None

    def decode_token(self, token_id: int) -> str:
        """Return the text that can be emitted after `token_id`, which may be empty."""
        if token_id in self._skipped_token_ids:
            return ""
        return self.append_text(self._detokenizer.decode_token(token_id) or "")

    def append_text(self, new_text: str) -> str:
        """Return the text that can be emitted after `new_text`.

        If a stop string is completed, the text is cut at the one that ends first, and `matched_stop_text` is set.
        """
        text = self._buffered_text + new_text
        matches = [(start + len(stop), start, stop) for stop in self._stop_strings if (start := text.find(stop)) >= 0]
        if matches:
            end, start, self.matched_stop_text = min(matches)
            self._buffered_text = ""
            return text[: end if self._include_stop_string else start]
        buffer_start = self._find_partial_stop_string(text)
        self._buffered_text = text[buffer_start:]
        return text[:buffer_start]

    def flush_pending_tokens(self) -> str:
        """Decode the tokens of an incomplete character, and return what can be emitted: nothing after a stop string."""
        pending_text = self._detokenizer.flush_pending_tokens()
        return "" if self.matched_stop_text else self.append_text(pending_text)

    def get_buffered_text(self) -> str:
        """Return the text that was withheld because it may begin a stop string."""
        return self._buffered_text

    def _find_partial_stop_string(self, text: str) -> int:
        """Return the offset of the longest suffix of `text` that begins a stop string, or `len(text)` if none does."""
        for offset in range(len(text)):
            if any(stop.startswith(text[offset:]) for stop in self._stop_strings):
                return offset
        return len(text)
