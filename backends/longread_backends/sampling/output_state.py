"""The output of one request, with its stop conditions and token bans."""

from collections.abc import Iterable

from tokenizers import Tokenizer

from longread_backends.protocol.generation import OUTPUT_PREFIX_TOKEN_COUNT, FinishReason, GenerationRequest
from longread_backends.protocol.markup import OutputMarkup, find_trailing_header
from longread_backends.sampling.detokenizer import PageDetokenizer
from longread_backends.sampling.no_repeat_ngram import NoRepeatNgramProcessor
from longread_backends.sampling.repetition_detection import RepetitionDetector


class OutputState:
    """Tracks a request's generated tokens. At each position, call `get_banned_token_ids` and then `append_token`."""

    def __init__(self, tokenizer: Tokenizer, markup: OutputMarkup, request: GenerationRequest) -> None:
        self.sampling_params = request.sampling_params
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.repeated_token_count = 0  # for the reason "loop", the number of trailing tokens that repeat earlier ones
        self._markup = markup
        self._detokenizer = PageDetokenizer(tokenizer, markup.page_break)
        self._repetition_detector = RepetitionDetector(markup)
        ngram_params = request.sampling_params.no_repeat_ngram
        self._ngram_processor = (
            NoRepeatNgramProcessor(ngram_params, markup, request.prompt_token_ids) if ngram_params else None
        )
        self._text_suffix = ""  # the end of the output text, in which a stop string may have started

    def get_banned_token_ids(self) -> frozenset[int]:
        """Return the tokens that the no-repeat n-gram rule or a `TokenBan` forbids at the next position."""
        page_text = self._detokenizer.page_text
        banned_ids = self._ngram_processor.get_banned_token_ids(page_text) if self._ngram_processor else frozenset()
        token_bans = self.sampling_params.token_bans
        if not token_bans:
            return banned_ids
        if len(self.token_ids) < OUTPUT_PREFIX_TOKEN_COUNT:
            return banned_ids | {ban.token_id for ban in token_bans if ban.label is None}
        if header := find_trailing_header(self._markup, page_text):
            return banned_ids | {ban.token_id for ban in token_bans if ban.label == header.label}
        return banned_ids

    def append_token(self, token_id: int) -> FinishReason | None:
        """Append `token_id` to the output, and return `finish_reason`, which is None until the output ends."""
        detokenizer = self._detokenizer
        params = self.sampling_params
        token_text = detokenizer.decode_token(token_id) or ""
        self.token_ids.append(token_id)
        if self._ngram_processor:
            self._ngram_processor.append_token(token_id)
            if detokenizer.completed_page_text is not None:
                self._ngram_processor.start_next_page()
        repeated_token_count = self._repetition_detector.detect_repetition(token_id, token_text, detokenizer.page_text)
        if repeated_token_count is not None:
            self.finish_reason = "loop"
            self.repeated_token_count = repeated_token_count
        elif token_id in params.stop_token_ids or (params.stop_strings and self._check_stop_strings(token_text)):
            self.finish_reason = "stop"
        elif len(self.token_ids) >= params.max_tokens:
            self.finish_reason = "length"
        return self.finish_reason

    def replay_tokens(self, token_ids: Iterable[int]) -> None:
        """Advance to the state that generating `token_ids` would have produced."""
        for token_id in token_ids:
            self.get_banned_token_ids()  # Called for its side effect on the n-gram processor's word counts.
            self.append_token(token_id)

    def _check_stop_strings(self, token_text: str) -> bool:
        """Append `token_text` to the retained suffix, and return whether the result contains a stop string."""
        text = self._text_suffix + token_text
        stop_strings = self.sampling_params.stop_strings
        self._text_suffix = text[-max(map(len, stop_strings)) :]
        return any(stop_string in text for stop_string in stop_strings)
