"""Predict the model's next output text, including its markup, from one page's text layer."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Literal, NamedTuple, get_args

from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.paragraphs import BlockRole, PageLayout
from longread_backends.layout.text_lines import TextLayer, TextLine, compute_enclosing_box
from longread_backends.protocol.markup import BlockHeader, OutputMarkup, normalize_coordinates
from longread_backends.spec_decode.coordinate_calibrator import CoordinateCalibrator
from longread_backends.spec_decode.line_selector import BlockLineSelector
from longread_backends.spec_decode.text_aligner import TextAligner

type PredictionKind = Literal[
    "markup",  # fixed syntax
    "label",  # markup that depends on the next block's label
    "x",  # a left or right coordinate
    "y",  # a top or bottom coordinate
    "text",  # this and the next two: a body, from the lines in the block's box
    "formula",
    "table",
    "page",  # a body that is aligned with the whole page instead of the block's box
    "unaligned",  # a body after output that does not match the text layer
    "terminator",  # the end of a block, without evidence from the text layer
]

# The kind of each segment that `OutputMarkup.format_header` returns.
_HEADER_KINDS: tuple[PredictionKind, ...] = ("label", "x", "markup", "y", "markup", "x", "markup", "y", "markup")
_TABLE_REFORMAT_GROWTH_RATIO = 1.2  # A table's expected body is reformatted whenever its output grows by this factor.
_MAX_RUNNING_HEADER_BLOCK_COUNT = 3  # A running header is preferred until the page has this many blocks.


class PredictedSegment(NamedTuple):
    """Predicted text of one kind. The proposer tracks a separate acceptance rate for each kind."""

    text: str
    kind: PredictionKind


class TextLayerPredictor:
    """Predicts one page's output.

    A block's header gives its box, so the text layer lines in that box are the expected body. The next block is taken
    from the inferred layout, and is selected again whenever the model generates one of its coordinates.
    """

    def __init__(
        self,
        markup: OutputMarkup,
        text_layer: TextLayer,
        calibrator: CoordinateCalibrator,
        predict_next_page: Callable[[], Iterator[PredictedSegment]] | None,
    ) -> None:
        """`predict_next_page` returns the first segments of the next page. It is None for the last page."""
        self._markup = markup
        self._calibrator = calibrator
        self._predict_next_page = predict_next_page
        self._layout = PageLayout(text_layer, one_block_per_line=markup.one_block_per_line)
        self._line_selector = BlockLineSelector(self._layout)
        self._page_text = ""
        self._block_labels: list[str] = []
        self._observed_labels: dict[BlockRole, str] = {}  # the model's label for the last list item and caption
        page_body = markup.format_body(markup.get_label("text"), text_layer, "")
        self._page_aligner = TextAligner(page_body, markup.ignored_text_pattern)
        # The current block.
        self._header: BlockHeader | None = None
        self._block_lines: Sequence[TextLine] = ()
        self._block_aligner = TextAligner("", markup.ignored_text_pattern)
        self._body_length_at_reformat = 0  # characters generated when the expected body was last formatted

    def predict_segments(self, page_text: str) -> Iterator[PredictedSegment]:
        """Yield the predicted continuation of `page_text`, which must extend the text of the previous call."""
        self._page_text = page_text
        for header in self._markup.find_headers(page_text, self._header.end if self._header else 0):
            self._start_block(header)
        if partial_header := self._markup.find_partial_header(page_text):
            segments = self._predict_block(partial_header.label, partial_header.coordinates)
            yield from _skip_characters(len(page_text) - partial_header.start, segments)
        elif self._header:
            yield from self._predict_after_header(self._header.label, page_text[self._header.end :])
        elif self._match_separator(page_text, None):
            yield from self._predict_separator_and_block(page_text)
        else:  # The output is plain text without blocks.
            remaining_text, is_aligned = self._page_aligner.align_text(page_text)
            yield PredictedSegment(remaining_text, "page" if is_aligned else "unaligned")

    def _start_block(self, header: BlockHeader) -> None:
        """Make `header` the current block: mark the lines in its box as read, and learn from its label and box."""
        markup = self._markup
        box = BoundingBox(*normalize_coordinates(markup, header.coordinates))
        role = markup.get_role(header.label)
        line_indices = [index for index, line in enumerate(self._layout.lines) if box.contains_center(line.box)]
        if role == "group":  # Its lines belong to the blocks that it contains.
            line_indices = []
        lines = [self._layout.lines[index] for index in line_indices]
        if lines and role not in ("table", "figure", "formula"):
            self._calibrator.record_observation(compute_enclosing_box(lines), header.coordinates)
            inferred_role = self._layout.get_paragraph(line_indices[0]).role
            if inferred_role in ("list_item", "caption"):
                self._observed_labels[inferred_role] = header.label
        self._line_selector.mark_lines_read(line_indices)
        self._header = header
        self._block_lines = lines
        self._block_aligner = TextAligner("", markup.ignored_text_pattern)
        self._format_expected_body(header.label)
        self._body_length_at_reformat = 0
        self._page_aligner.start_next_block()
        self._block_labels.append(header.label)

    def _format_expected_body(self, label: str) -> None:
        """Format the current block's lines as a `label` body, and replace the block aligner if that text changed."""
        expected_body = self._markup.format_body(label, self._block_lines, self._page_text)
        if expected_body != self._block_aligner.expected_text:
            self._block_aligner = TextAligner(expected_body, self._markup.ignored_text_pattern)

    def _predict_after_header(self, label: str, generated_text: str) -> Iterator[PredictedSegment]:
        """Yield the rest of the current block and then the next block. `generated_text` follows the current header."""
        terminator = self._markup.get_block_terminator(label)
        if terminator in generated_text:
            separator_prefix = generated_text[generated_text.rindex(terminator) :]
            if self._match_separator(separator_prefix, None):
                yield from self._predict_separator_and_block(separator_prefix)
                return
        body = self._predict_remaining_body(label, generated_text)
        yield body
        if not body.text and (body.kind == "unaligned" or not self._layout.lines):
            yield PredictedSegment(terminator, "terminator")
        else:
            yield from self._predict_separator_and_block("")

    def _predict_remaining_body(self, label: str, generated_body: str) -> PredictedSegment:
        """Return the text that is expected after `generated_body` in the current block, whose label is `label`."""
        kind = self._get_body_kind(label)
        remaining_text, is_aligned = self._block_aligner.align_text(generated_body)
        has_grown = len(generated_body) > _TABLE_REFORMAT_GROWTH_RATIO * self._body_length_at_reformat
        if (kind == "table" and has_grown) or (kind == "text" and not is_aligned):
            # The output may have revealed another formatting convention.
            self._body_length_at_reformat = len(generated_body)
            self._format_expected_body(label)
            remaining_text, is_aligned = self._block_aligner.align_text(generated_body)
        if is_aligned:
            return PredictedSegment(remaining_text, kind)
        # The block's box may be wrong, so search the whole page.
        remaining_page_text, is_aligned = self._page_aligner.align_text(generated_body)
        if is_aligned and kind == "text":
            return PredictedSegment(remaining_page_text, "page")
        return PredictedSegment(remaining_text, "unaligned")

    def _predict_separator_and_block(self, separator_prefix: str) -> Iterator[PredictedSegment]:
        """Yield the rest of the separator that starts with `separator_prefix`, and then the next block or page."""
        is_page_start = len(self._block_labels) < _MAX_RUNNING_HEADER_BLOCK_COUNT
        start_index = self._line_selector.find_start_index((), "header" if is_page_start else "text")
        if start_index is not None:
            expected_label: str | None = self._predict_label(self._layout.get_paragraph(start_index).role)
        else:
            expected_label = None if self._layout.lines else self._markup.get_label("text")
        if match := self._match_separator(separator_prefix, expected_label):
            separator, label = match
            yield PredictedSegment(separator[len(separator_prefix) :], "markup")
            if label:
                yield from self._predict_block(label, ())
            elif self._predict_next_page:
                yield from self._predict_next_page()

    def _match_separator(self, prefix: str, expected_label: str | None) -> tuple[str, str | None] | None:
        """Return a separator that starts with `prefix` and the label that follows it, or None if none does.

        `expected_label` is tried first. The label None denotes the end of the page.
        """
        markup = self._markup
        for label in chain([expected_label], map(markup.get_label, get_args(BlockRole.__value__)), [None]):
            if label is None and self._predict_next_page and markup.page_break:
                separator = "".join(map(markup.get_block_terminator, self._block_labels[-1:])) + markup.page_break.text
            else:
                separator = markup.format_separator(self._block_labels, label)
            if separator.startswith(prefix):
                return separator, label
        return None

    def _predict_block(self, label: str, generated_coordinates: Sequence[int]) -> Iterator[PredictedSegment]:
        """Yield a whole `label` block whose header starts with `generated_coordinates`, and the header after it."""
        markup = self._markup
        edges = normalize_coordinates(markup, generated_coordinates)
        lines = self._line_selector.select_lines(edges, markup.get_role(label))
        predicted_coordinates: Sequence[int]
        if lines:
            predicted_coordinates = self._calibrator.predict_coordinates(compute_enclosing_box(lines))
        else:
            predicted_coordinates = self._header.coordinates if self._header else (0, 0, 0, 0)
        coordinates = [*generated_coordinates, *predicted_coordinates[len(generated_coordinates) :]]
        yield from map(PredictedSegment, markup.format_header(label, coordinates), _HEADER_KINDS)
        if lines:
            yield PredictedSegment(markup.format_body(label, lines, self._page_text), self._get_body_kind(label))
            terminator = markup.get_block_terminator(label)
            yield PredictedSegment(terminator, "markup")
            yield from self._predict_following_header(label, terminator, lines)

    def _predict_following_header(
        self, label: str, terminator: str, lines: Sequence[TextLine]
    ) -> Iterator[PredictedSegment]:
        """Yield the separator and the header after the `terminator` of a predicted `label` block of `lines`."""
        markup = self._markup
        next_label = label
        header_parts: list[str] = []
        next_index = self._layout.lines.index(lines[-1]) + 1
        if self._line_selector.is_unread(next_index):
            _, box, role = self._layout.get_paragraph(next_index)
            next_label = self._predict_label(role)
            header_parts = markup.format_header(next_label, self._calibrator.predict_coordinates(box))
        separator = markup.format_separator([*self._block_labels[-1:], label], next_label)
        yield PredictedSegment(separator[len(terminator) :], "label")
        yield from map(PredictedSegment, header_parts, _HEADER_KINDS)

    def _predict_label(self, role: BlockRole) -> str:
        """Return the model's last label for a list item or caption `role`, or else the markup's default."""
        return self._observed_labels.get(role, self._markup.get_label(role))

    def _get_body_kind(self, label: str) -> PredictionKind:
        role = self._markup.get_role(label)
        return role if role == "table" or role == "formula" else "text"


def _skip_characters(character_count: int, segments: Iterator[PredictedSegment]) -> Iterator[PredictedSegment]:
    """Yield `segments` without the first `character_count` characters of their concatenated text."""
    for segment in segments:
        if character_count < len(segment.text):
            yield PredictedSegment(segment.text[character_count:], segment.kind)
        character_count = max(0, character_count - len(segment.text))
