"""The no-repeat n-gram rule, with an exception for repetition that the page's text layer confirms."""

import re
from collections import Counter, deque
from collections.abc import Sequence
from functools import cached_property

from longread_backends.layout.text_normalization import TRAILING_WORD_PATTERN, split_words_and_symbols
from longread_backends.protocol.generation import NoRepeatNgramParams
from longread_backends.protocol.markup import OutputMarkup

_RECENT_WORD_COUNT = 8  # the words and symbols that represent a repeated n-gram in the comparison with the references
_MAX_MARKUP_ONLY_TOKEN_COUNT = 128  # They also represent this many tokens without words, such as a row's empty cells.
# Matches an incomplete tag, word or LaTeX command at the end of the text.
_INCOMPLETE_SUFFIX_PATTERN = re.compile(rf"<(?:[/|A-Za-z][^<>]{{0,40}})?\Z|\\?{TRAILING_WORD_PATTERN}|\\\Z")
_MAX_INCOMPLETE_SUFFIX_LENGTH = 48  # characters


class NoRepeatNgramProcessor:
    """Finds the tokens that would repeat an n-gram of the recent prompt and output.

    Pages also contain real repetition, such as identical table rows. Therefore nothing is banned while at least half
    of the recent words occur on some reference page at least as often as on the current output page. Words are counted
    instead of aligned, because a PDF may draw a table in any order.
    """

    def __init__(self, params: NoRepeatNgramParams, markup: OutputMarkup, prompt_token_ids: Sequence[int]) -> None:
        self._params = params
        self._markup = markup
        # One character, chr(token_id), per token, so that searches run in C.
        self._window = "".join(map(chr, prompt_token_ids[-params.window_size :]))
        self.start_next_page()

    def append_token(self, token_id: int) -> None:
        self._window = (self._window + chr(token_id))[-self._params.window_size :]

    def start_next_page(self) -> None:
        """Reset the word counts at a page break, and keep the n-gram window.

        The counts exempt repetition that the reference texts confirm from the no-repeat n-gram ban.
        """
        self._counted_length = 0  # characters of the page text whose words are counted
        self._markup_only_token_count = 0
        self._output_word_counts: Counter[str] = Counter()
        self._recent_words: deque[str] = deque(maxlen=_RECENT_WORD_COUNT)

    def get_banned_token_ids(self, page_text: str) -> frozenset[int]:
        """Return the tokens that may not come next. `page_text` is the output since the last page break.

        This updates the word counts, so call it once per position.
        """
        window = self._window
        prefix_length = self._params.ngram_size - 1
        if len(window) <= prefix_length:
            return frozenset()
        prefix = window[len(window) - prefix_length :]
        match_index = window.find(prefix, 0, -1)
        if match_index < 0 or self._check_repetition_against_references(page_text):
            return frozenset()
        banned_token_ids = set()
        while match_index >= 0:
            banned_token_ids.add(ord(window[match_index + prefix_length]))
            match_index = window.find(prefix, match_index + 1, -1)
        return frozenset(banned_token_ids - self._params.exempt_token_ids)

    def _check_repetition_against_references(self, page_text: str) -> bool:
        """Count the new words of `page_text`, and return whether the reference texts confirm the recent words."""
        if not self._params.reference_texts:
            return False
        new_words = self._consume_new_words(page_text)
        self._output_word_counts.update(new_words)
        self._recent_words += new_words
        self._markup_only_token_count = 0 if new_words else self._markup_only_token_count + 1
        if self._markup_only_token_count > _MAX_MARKUP_ONLY_TOKEN_COUNT:
            return False
        excess_word_count = sum(
            self._output_word_counts[word] > self._reference_word_counts[word] for word in self._recent_words
        )
        return 2 * excess_word_count <= len(self._recent_words)

    def _consume_new_words(self, page_text: str) -> list[str]:
        """Return the complete words and symbols of `page_text` after `_counted_length`, and advance that offset."""
        markup = self._markup
        search_start = max(self._counted_length, len(page_text) - _MAX_INCOMPLETE_SUFFIX_LENGTH)
        incomplete_suffix = _INCOMPLETE_SUFFIX_PATTERN.search(page_text, search_start)
        text = page_text[: incomplete_suffix.start()] if incomplete_suffix else page_text
        if markup.find_partial_header(text) or markup.find_partial_header(text + markup.get_label("text")):
            return []  # The text ends inside a header, or directly before its label.
        start = self._counted_length
        self._counted_length = len(text)
        return split_words_and_symbols(markup.strip_markup(text[start:]))

    @cached_property
    def _reference_word_counts(self) -> Counter[str]:
        """The maximum count of each word and symbol on any one reference page."""
        max_counts: Counter[str] = Counter()
        for reference_text in self._params.reference_texts:
            max_counts |= Counter(split_words_and_symbols(reference_text))
        return max_counts
