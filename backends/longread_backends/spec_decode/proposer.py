"""Propose a request's draft tokens, and choose the draft length that maximizes expected throughput."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from tokenizers import Tokenizer

from longread_backends.layout.text_lines import TextLayer
from longread_backends.protocol.markup import OutputMarkup
from longread_backends.sampling.detokenizer import PageDetokenizer
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS
from longread_backends.spec_decode.page_tracker import PageTracker
from longread_backends.spec_decode.predicted_output import PredictedOutputMatcher
from longread_backends.spec_decode.text_layer_predictor import PredictedSegment

type _DraftCandidate = deque[tuple[int, str]]  # (token id, prediction kind)

_PRIOR_ACCEPTANCE_RATES = {
    # From the text layer; see `PredictionKind`.
    "markup": 0.97,
    "label": 0.9,
    "x": 0.5,
    "y": 0.4,
    "text": 0.96,
    "formula": 0.75,
    "table": 0.85,
    "unaligned": 0.4,
    "page": 0.85,
    "terminator": 0.1,
    # From n-gram lookup in the output, by the length of the matching context, rounded down to a power of two.
    "ngram 1": 0.2,
    "ngram 2": 0.4,
    "ngram 4": 0.65,
    "ngram 8": 0.85,
    # From the predicted output, after a long match and after a short one.
    "predicted": 0.95,
    "resumed": 0.6,
}
_PRIOR_WEIGHT_TOKENS = 8  # A prior acceptance rate counts as this many observed tokens.
_DECAY_FACTOR = 0.97  # Each observed token multiplies the earlier counts of its kind by this.

_MAX_DRAFT_CHARACTERS = 7 * MAX_DRAFT_TOKENS  # enough text for a draft of maximum length
_MAX_HISTORY_TOKENS = 4096  # bounds the n-gram search
_NGRAM_LOOKUP_LENGTHS = (16, 8, 6, 4, 3, 2, 1)  # tokens, in the order tried
_MAX_NGRAM_KIND_LENGTH = 8  # Longer contexts share this acceptance rate.
_NGRAM_KINDS_BY_CONTEXT_LENGTH = tuple(
    f"ngram {min(_MAX_NGRAM_KIND_LENGTH, 2 ** length.bit_length() // 2)}"
    for length in range(max(_NGRAM_LOOKUP_LENGTHS) + MAX_DRAFT_TOKENS)
)

# After this many consecutive tokens that no candidate predicted, drafting is suspended for increasing intervals.
_BACKOFF_MISS_THRESHOLD = 8
_MISSES_PER_BACKOFF_TOKEN = 4
_MAX_BACKOFF_TOKENS = 32


class DraftProposer:
    """Drafts for one request from its text layers, its own output, or the client's predicted output.

    Each source gives one candidate. The proposer tracks an acceptance rate for each kind of predicted token, and uses
    the candidate with the most expected accepted tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        markup: OutputMarkup,
        text_layers: Sequence[TextLayer],
        predicted_token_ids: Sequence[int] = (),
    ) -> None:
        self._tokenizer = tokenizer
        self._prediction_matcher = PredictedOutputMatcher(predicted_token_ids)
        self._page_tracker = PageTracker(markup, text_layers)
        self._detokenizer = PageDetokenizer(tokenizer, markup.page_break)
        self._token_history = ""  # One character, chr(token_id), per token, so that searches run in C.
        # For each kind, the decayed counts of (matching, compared) tokens.
        self._acceptance_counts = {
            kind: (rate * _PRIOR_WEIGHT_TOKENS, float(_PRIOR_WEIGHT_TOKENS))
            for kind, rate in _PRIOR_ACCEPTANCE_RATES.items()
        }
        self._candidates: list[_DraftCandidate] = []
        self._consecutive_miss_count = 0
        self._backoff_token_count = 0  # No draft is proposed while this is positive.

    def append_tokens(self, token_ids: Sequence[int]) -> None:
        """Record newly generated `token_ids`, and update the acceptance rates from the last candidates."""
        self._token_history = self._token_history[-_MAX_HISTORY_TOKENS:] + "".join(map(chr, token_ids))
        for token_id in token_ids:
            token_text = self._detokenizer.decode_token(token_id)
            if token_text and "<" in token_text:
                self._backoff_token_count = 0  # Markup is predictable on any page.
            else:
                self._backoff_token_count -= 1
            if self._detokenizer.completed_page_text is not None:
                self._page_tracker.start_next_page()
            self._update_acceptance_counts(token_id)

    def propose_draft(self, draft_costs: Sequence[float]) -> list[int]:
        """Return the draft with the most expected output tokens per unit of time, which may be empty.

        `draft_costs[n]` is the relative duration of a forward pass with n draft tokens.
        """
        if self._backoff_token_count > 0:
            return []
        excess_miss_count = self._consecutive_miss_count - _BACKOFF_MISS_THRESHOLD
        self._backoff_token_count = min(excess_miss_count // _MISSES_PER_BACKOFF_TOKEN, _MAX_BACKOFF_TOKENS)
        self._candidates = [
            self._propose_from_text_layer(self._detokenizer.page_text),
            self._propose_from_history(),
            self._prediction_matcher.propose_continuation(self._token_history),
        ]
        # For each token of each candidate, the probability that it and all earlier tokens are accepted.
        survival_curves = [
            list(accumulate((self._estimate_acceptance_rate(kind) for _, kind in candidate), mul))
            for candidate in self._candidates
        ]
        best_candidate, best_curve = max(
            zip(self._candidates, survival_curves, strict=True), key=lambda pair: sum(pair[1])
        )
        expected_token_counts = accumulate(best_curve, initial=1.0)
        throughputs = [count / cost for count, cost in zip(expected_token_counts, draft_costs, strict=False)]
        draft_length = throughputs.index(max(throughputs))
        return [token_id for token_id, _ in best_candidate][:draft_length]

    def _update_acceptance_counts(self, token_id: int) -> None:
        """Compare the generated `token_id` with the next token of each candidate, whether or not it was verified."""
        self._consecutive_miss_count += 1
        for candidate in filter(None, self._candidates):
            proposed_token_id, kind = candidate.popleft()
            match_count, total_count = self._acceptance_counts[kind]
            match_count *= _DECAY_FACTOR
            if proposed_token_id == token_id:
                match_count += 1
                self._consecutive_miss_count = 0
                self._backoff_token_count = 0
            else:
                candidate.clear()
            self._acceptance_counts[kind] = match_count, _DECAY_FACTOR * total_count + 1

    def _estimate_acceptance_rate(self, kind: str) -> float:
        """Return the observed acceptance rate of `kind`, smoothed with one token at the prior rate."""
        match_count, total_count = self._acceptance_counts[kind]
        return (match_count + _PRIOR_ACCEPTANCE_RATES[kind]) / (total_count + 1)

    def _propose_from_text_layer(self, page_text: str) -> _DraftCandidate:
        """Tokenize the continuation of `page_text` that the text layer predicts."""
        segments: list[PredictedSegment] = []
        segment_offsets = [0]
        for segment in self._page_tracker.predict_segments(page_text):
            segments.append(segment)
            segment_offsets.append(segment_offsets[-1] + len(segment.text))
            if segment_offsets[-1] >= _MAX_DRAFT_CHARACTERS:
                break
        predicted_text = "".join(segment.text for segment in segments)[:_MAX_DRAFT_CHARACTERS]
        encoding = self._tokenizer.encode(predicted_text, add_special_tokens=False)
        kinds = [segments[bisect_right(segment_offsets, start) - 1].kind for start, _ in encoding.offsets]
        # The tokens of an incomplete character are already generated, but are not yet part of `page_text`.
        pending_count = len(self._detokenizer.pending_token_ids)
        if encoding.ids[:pending_count] != self._detokenizer.pending_token_ids:
            return deque()
        return deque(list(zip(encoding.ids, kinds, strict=True))[pending_count : pending_count + MAX_DRAFT_TOKENS])

    def _propose_from_history(self) -> _DraftCandidate:
        """Return the tokens after the last earlier occurrence of the output's suffix, repeated to fill a draft."""
        history = self._token_history
        for match_length in _NGRAM_LOOKUP_LENGTHS:
            match_start = history.rfind(history[-match_length:], 0, -1)
            if match_start >= 0:
                match_end = match_start + match_length
                continuation = (history[match_end : match_end + MAX_DRAFT_TOKENS] * MAX_DRAFT_TOKENS)[:MAX_DRAFT_TOKENS]
                kinds = _NGRAM_KINDS_BY_CONTEXT_LENGTH[match_length:]
                return deque(zip(map(ord, continuation), kinds, strict=False))
        return deque()
