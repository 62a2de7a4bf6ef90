"""Break a text into the lines detected in the page image, by their lengths and the gaps between their words."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longread.documents.raster import LineExtent
from longread.exporters.glyph_widths import estimate_glyph_width
from longread_backends.layout.text_normalization import UNSPACED_SCRIPT_RANGES

type Float64Array = NDArray[np.float64]

_BEAM_WIDTH = 8  # hypotheses kept after each line
_LENGTH_TOLERANCE = 0.2  # ratio of a line's length, by which its text may differ from it
_MAX_BREAK_CANDIDATES = 40  # for one line; only a text far longer than its lines has more
_MAX_COST_ABOVE_BEST = 5  # a hypothesis beyond it is pruned
_MAX_GAP_DISTANCE_EM = 1.2  # beyond it, a space and a gap are unrelated
_LENGTH_COST_PER_EM = 0.8  # of the error in one line's length
_DRIFT_COST_PER_EM = 0.15  # of the cumulative error in all lines so far
_HYPHENATION_COST = 1.5  # of a break within a word, in the unit of the other costs
_MID_CELL_BREAK_COST = 1.0  # of a break at a space within a table cell
_EMPTY_LINE_COST_PER_EM = 0.6  # of a detected line that gets no text
_MAX_PROPORTIONAL_COST_PER_EM = 0.2  # above it, monospaced widths are tried too
_SPACE_WIDTH_LINE_HEIGHTS = 0.4  # A wider gap counts as one space.
_MIN_SPACE_GAP_LINE_HEIGHTS = 0.15  # a narrower gap is no space, and one twice as wide certainly is
_UNSPACED_CHARACTER_PATTERN = re.compile(f"[{UNSPACED_SCRIPT_RANGES}\uac00-\ud7af、。，]")
_HYPHENATION_POINT_PATTERN = re.compile(r"(?<=[^\W\d_]{2})(?=[^\W\d_]{2})|(?<=\w[-–—/])(?=\w)")


class _LineBreakResult(NamedTuple):
    cost: float
    texts: list[str]


class _LineGeometry(NamedTuple):
    length: float
    gap_centers: Float64Array  # as ratios of its length
    gap_weights: Float64Array


def break_text_into_lines(text: str, line_extents: Sequence[LineExtent]) -> list[str]:
    """Return the part of `text` for each of `line_extents`, which may be empty.

    `text` has single spaces, and tabs between a table's cells. A hyphenated word stays whole, on its first line.
    """
    if len(line_extents) == 1 or len(line_extents) == text.count("\t") + 1:
        return [" ".join(cell.split()) for cell in text.split("\t", len(line_extents) - 1)]
    widths = np.array([estimate_glyph_width(" " if character == "\t" else character) for character in text])
    best = _LineBreakSearch(text, widths, line_extents).find_best_breaks()
    if text.isascii() and "\t" not in text and best.cost > _MAX_PROPORTIONAL_COST_PER_EM * widths.sum():
        best = min(best, _LineBreakSearch(text, np.full(len(text), widths.mean()), line_extents).find_best_breaks())
    return best.texts


class _LineBreakSearch:
    """A beam search for the line breaks of `text`, whose characters have `widths`. Distances are in ems."""

    def __init__(self, text: str, widths: Float64Array, line_extents: Sequence[LineExtent]) -> None:
        self._text = text
        self._line_extents = line_extents
        self._character_offsets = np.concatenate([[0], widths.cumsum()])
        spaces = np.array([match.start() for match in re.finditer("[ \t]", text)], int)
        self._space_centers = (self._character_offsets[spaces] + self._character_offsets[spaces + 1]) / 2
        self._break_indices, self._break_costs = (
            np.array(values) for values in zip(*sorted(_find_break_costs(text).items()), strict=True)
        )
        self._break_offsets = self._character_offsets[self._break_indices]
        lengths = np.array([measure_foreground_length(extent) for extent in line_extents])
        self._scale = (
            max(
                self._character_offsets[-1] / 2,
                self._character_offsets[-1] - estimate_glyph_width(" ") * (len(line_extents) - 1),
            )
            / lengths.sum()
        )
        self._expected_end_offsets = lengths.cumsum() * self._character_offsets[-1] / lengths.sum()

    def find_best_breaks(self) -> _LineBreakResult:
        """Return the lowest-cost split. The beam maps an end index in the text to its cost and its earlier breaks."""
        beam: dict[int, tuple[float, tuple[int, ...]]] = {0: (0, ())}
        for index, extent in enumerate(self._line_extents):
            candidates: dict[int, tuple[float, tuple[int, ...]]] = {}
            line = _LineGeometry(measure_foreground_length(extent) * self._scale, *_measure_gaps(extent))
            for start, (cost, path) in beam.items():
                ends, costs = self._score_line_ends(start, line, is_last=index == len(self._line_extents) - 1)
                for end, line_cost in zip(ends.tolist(), costs.tolist(), strict=True):
                    if end not in candidates or cost + line_cost < candidates[end][0]:
                        candidates[end] = cost + line_cost, (*path, end)
            ranks = {
                end: candidate[0]
                + _DRIFT_COST_PER_EM * abs(self._character_offsets[end] - self._expected_end_offsets[index])
                for end, candidate in candidates.items()
            }
            best = sorted(ranks, key=ranks.__getitem__)[:_BEAM_WIDTH]
            beam = {end: candidates[end] for end in best if ranks[end] < ranks[best[0]] + _MAX_COST_ABOVE_BEST}
        cost, path = beam[len(self._text)]
        cuts = [0, *map(self._advance_to_word_end, path)]
        return _LineBreakResult(cost, [" ".join(self._text[a:b].split()) for a, b in pairwise(cuts)])

    def _score_line_ends(
        self, start: int, line: _LineGeometry, *, is_last: bool
    ) -> tuple[NDArray[np.int64], Float64Array]:
        """Return the indices at which `line` may end if its text starts at index `start`, and the cost of each."""
        length = line.length
        text_start = start + 1 if self._text[start : start + 1].isspace() else start
        left = self._character_offsets[text_start]
        min_index, max_index = self._break_offsets.searchsorted(
            [left + length * (1 - _LENGTH_TOLERANCE), left + length * (1 + _LENGTH_TOLERANCE)]
        )
        first = max(min_index - 1, self._break_indices.searchsorted(start, "right"))
        step = 1 + max(0, max_index - first) // _MAX_BREAK_CANDIDATES
        selection: slice
        if is_last:  # only the end of the text, unless the line starts there
            selection = slice(-1, None) if start < len(self._text) else slice(0, 0)
        else:
            selection = slice(first, max_index + 1, step)
        ends = self._break_indices[selection]
        spans = np.maximum(self._character_offsets[ends] - left, 0.01)
        costs = (
            self._break_costs[selection]
            + _LENGTH_COST_PER_EM * abs(spans - length)
            + self._compute_gap_mismatch(left, spans, line)
        )
        if is_last and ends.size:
            return ends, costs
        return np.append(ends, start), np.append(costs, _EMPTY_LINE_COST_PER_EM * length)

    def _compute_gap_mismatch(self, left: float, spans: Float64Array, line: _LineGeometry) -> Float64Array:
        """Return the cost of the distances between spaces and the line's gaps, for each candidate text width.

        The text starts at offset `left`, and each width in `spans` is stretched to the line's length.
        """
        length, gap_centers, gap_weights = line
        first, last = self._space_centers.searchsorted([left, left + spans.max(initial=0)])
        space_ratios = (self._space_centers[first:last] - left) / spans[:, None]  # [ends, spaces]
        expanded_ratios = space_ratios[..., None]
        distances = np.where(
            expanded_ratios < 1, abs(expanded_ratios - gap_centers) * length, _MAX_GAP_DISTANCE_EM
        )  # [ends, spaces, gaps]
        spaces = (distances + _MAX_GAP_DISTANCE_EM * (1 - gap_weights)).min(2, initial=_MAX_GAP_DISTANCE_EM) * (
            space_ratios < 1
        )
        total: Float64Array = spaces.sum(1) + distances.min(1, initial=_MAX_GAP_DISTANCE_EM) @ gap_weights
        return total

    def _advance_to_word_end(self, end: int) -> int:
        while 0 < end < len(self._text) and _is_within_word(self._text[end - 1 : end + 1]):
            end += 1
        return end


def _find_break_costs(text: str) -> dict[int, float]:
    """Return the cost of a line break at each possible index of `text`, for aligning it with detected lines."""
    break_costs = {match.start(): _HYPHENATION_COST for match in _HYPHENATION_POINT_PATTERN.finditer(text)}
    break_costs |= {
        index: 0
        for match in _UNSPACED_CHARACTER_PATTERN.finditer(text)
        for index in match.span()
        if index and text[index - 1] not in " \t"
    }
    space_cost = _MID_CELL_BREAK_COST if "\t" in text else 0.0
    break_costs |= {match.start(): space_cost if match[0] == " " else 0.0 for match in re.finditer("[ \t]", text)}
    return break_costs | {len(text): 0}


def _is_within_word(pair: str) -> bool:
    return not (pair[1].isspace() or _UNSPACED_CHARACTER_PATTERN.search(pair))


def measure_foreground_length(line_extent: LineExtent) -> float:
    """Return the line's length, with each gap counted as at most one space."""
    length = abs(line_extent.length_vector)
    space = _SPACE_WIDTH_LINE_HEIGHTS * abs(line_extent.height_vector)
    return length - sum(max(0, (right - left) * length - space) for left, right in line_extent.gaps)


def _measure_gaps(extent: LineExtent) -> tuple[Float64Array, Float64Array]:
    """Return each gap's center as a ratio of the foreground length, and its weight as a space, from 0 to 1."""
    length = abs(extent.length_vector)
    height = abs(extent.height_vector)
    lefts, rights = np.array(extent.gaps).reshape(-1, 2).T * length
    excess = np.maximum(0, rights - lefts - _SPACE_WIDTH_LINE_HEIGHTS * height)
    gap_centers = (lefts + rights + excess) / 2 - excess.cumsum()
    gap_weights = ((rights - lefts) / height - _MIN_SPACE_GAP_LINE_HEIGHTS) / _MIN_SPACE_GAP_LINE_HEIGHTS
    return gap_centers / (length - excess.sum()), gap_weights.clip(0, 1)
