"""Incremental detokenization of a request's output, optionally split into pages."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from longread_backends.protocol.markup import PageBreak

_PAGE_BREAK_LOOKBACK_LENGTH = 24  # characters; covers a page break and the context that its pattern needs


class IncrementalDetokenizer:
    """Decodes one token at a time, keeping special tokens and buffering incomplete UTF-8 sequences."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._decode_stream = DecodeStream(skip_special_tokens=False)
        self.pending_token_ids: list[int] = []  # buffered tokens that end inside a multi-byte character

    def decode_token(self, token_id: int) -> str | None:
        """Return the text that `token_id` completes, or None if it ends inside a multi-byte character."""
        token_text: str | None
        try:
            token_text = self._decode_stream.step(self._tokenizer, token_id)
        except Exception:  # With SentencePiece decoding, an invalid byte also invalidates bytes already returned.
            self.pending_token_ids.append(token_id)
            return self.flush_pending_tokens()
        self.pending_token_ids = [*self.pending_token_ids, token_id] if token_text is None else []
        return token_text

    def flush_pending_tokens(self) -> str:
        """Reset the decoder, and return the text of `pending_token_ids` even if it is an incomplete character."""
        token_ids = self.pending_token_ids
        self.pending_token_ids = []
        self._decode_stream = DecodeStream(skip_special_tokens=False)
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text


class PageDetokenizer(IncrementalDetokenizer):
    """An incremental detokenizer that also accumulates the text of the current page."""

    def __init__(self, tokenizer: Tokenizer, page_break: PageBreak | None) -> None:
        super().__init__(tokenizer)
        self._page_break = page_break
        self.page_text = ""  # the text since the last page break
        self.completed_page_text: str | None = None  # the previous page, if the last token completed a page break

    def decode_token(self, token_id: int) -> str | None:
        """Decode `token_id` as the base class does, and update `page_text` and `completed_page_text`."""
        token_text = super().decode_token(token_id)
        self.completed_page_text = None
        if token_text:
            self.page_text = text = self.page_text + token_text
            search_start = max(0, len(text) - len(token_text) - _PAGE_BREAK_LOOKBACK_LENGTH)
            if self._page_break and self._page_break.text in text[search_start:]:
                match = self._page_break.pattern.search(text, search_start)
                if match:
                    self.completed_page_text = text[: match.start()]
                    self.page_text = text[match.end() :]
        return token_text
