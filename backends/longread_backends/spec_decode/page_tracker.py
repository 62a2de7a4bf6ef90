"""Track which page of a page group the model is transcribing."""

from collections.abc import Iterator, Sequence

from longread_backends.layout.text_lines import TextLayer, to_plain_text
from longread_backends.layout.text_normalization import collect_ngrams, split_words
from longread_backends.protocol.markup import OutputMarkup
from longread_backends.spec_decode.coordinate_calibrator import CoordinateCalibrator
from longread_backends.spec_decode.text_layer_predictor import PredictedSegment, TextLayerPredictor

# The lengths in characters at which a page's output is compared with the text layers of nearby pages.
_CHECK_LENGTHS = (80, 160, 320, 640, 1280)
_LOOKBEHIND_PAGE_COUNT = 1  # A model may repeat the previous page.
_LOOKAHEAD_PAGE_COUNT = 2  # A model may skip pages.
_CURRENT_PAGE_NGRAM_BONUS = 3  # Another page needs this many more shared n-grams to tie with the current page.


class PageTracker:
    """Predicts output from the current page's text layer, allowing for a page that the model repeats or skips."""

    def __init__(self, markup: OutputMarkup, text_layers: Sequence[TextLayer]) -> None:
        self._markup = markup
        self._text_layers = text_layers or [()]
        self._calibrator = CoordinateCalibrator(markup.grid_size)
        self._page_index = -1 if len(text_layers) > 1 else 0  # A multi-page output starts with a page break.
        self._predictors: dict[int, TextLayerPredictor] = {}
        self._ngrams_by_page: dict[int, set[str]] = {}
        self._remaining_check_lengths = list(_CHECK_LENGTHS)

    def start_next_page(self) -> None:
        """Advance after a page break. On the last page, restart that page."""
        self._predictors.pop(self._page_index, None)
        self._page_index = min(self._page_index + 1, len(self._text_layers) - 1)
        self._remaining_check_lengths = list(_CHECK_LENGTHS)

    def predict_segments(self, page_text: str) -> Iterator[PredictedSegment]:
        """Return the predicted continuation of `page_text`, which is the output since the last page break."""
        check_lengths = self._remaining_check_lengths
        if check_lengths and len(page_text) >= check_lengths[0] and len(self._text_layers) > 1:
            self._remaining_check_lengths = [length for length in check_lengths if length > len(page_text)]
            self._switch_to_matching_page(page_text)
        return self._get_predictor(self._page_index).predict_segments(page_text)

    def _get_predictor(self, page_index: int) -> TextLayerPredictor:
        """Return the predictor for `page_index`, creating it on first use. Index -1 has an empty text layer."""
        if page_index not in self._predictors:
            has_next_page = page_index + 1 < len(self._text_layers)
            predict_next_page = (
                (lambda: self._get_predictor(page_index + 1).predict_segments("")) if has_next_page else None
            )
            text_layer = self._text_layers[page_index] if page_index >= 0 else ()
            predictor = TextLayerPredictor(self._markup, text_layer, self._calibrator, predict_next_page)
            self._predictors[page_index] = predictor
        return self._predictors[page_index]

    def _switch_to_matching_page(self, page_text: str) -> None:
        """Select the nearby page whose text layer shares the most n-grams with `page_text`."""
        output_ngrams = collect_ngrams(split_words(self._markup.strip_markup(page_text)))
        candidate_indices = range(
            max(0, self._page_index - _LOOKBEHIND_PAGE_COUNT),
            min(self._page_index + _LOOKAHEAD_PAGE_COUNT + 1, len(self._text_layers)),
        )
        self._ngrams_by_page = {
            index: self._ngrams_by_page.get(index) or self._collect_page_ngrams(index) for index in candidate_indices
        }

        def score_page(index: int) -> int:
            bonus = _CURRENT_PAGE_NGRAM_BONUS if index == self._page_index else 0
            return len(output_ngrams & self._ngrams_by_page[index]) + bonus

        best_index = max(candidate_indices, key=score_page)
        if best_index != self._page_index:
            self._page_index = best_index
            self._predictors = {}

    def _collect_page_ngrams(self, page_index: int) -> set[str]:
        return collect_ngrams(split_words(to_plain_text(self._text_layers[page_index])))
