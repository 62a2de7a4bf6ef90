"""Measure the exact extent and the word gaps of text lines in an image. The detector gives only loose boxes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from longread.documents.raster import DetectedLine, LineExtent

# Each line is resampled to a horizontal strip.
_STRIP_HEIGHT = 32  # pixels
_MAX_STRIP_ASPECT_RATIO = 300  # bounds the pixels of a very long line's strip
_CORE_ROWS = slice(7, 25)  # the strip rows that adjacent lines do not reach
# A foreground pixel's contrast exceeds this ratio of this percentile of the contrast in the core rows.
_MIN_FOREGROUND_CONTRAST_RATIO = 0.45
_PEAK_CONTRAST_PERCENTILE = 98
_HORIZONTAL_RULE_COVERAGE = 0.9  # A row with more foreground than this is a ruling line or an underline.
_VERTICAL_RULE_COVERAGE = 0.9  # A column with this much is a ruling line, because the strip is taller than any letter.
_MIN_TEXT_ROW_DENSITY = 0.08  # relative to the densest row, for a row that belongs to the line
_MIN_WORD_GAP_RATIO = 0.12  # of the line height; a narrower gap separates letters


def measure_line_extents(image: Image.Image, lines: Sequence[DetectedLine]) -> tuple[LineExtent, ...]:
    """Return the extent of each of `lines` in `image`, omitting the lines that have no foreground pixels."""
    grayscale = image.convert("L")
    extents = (_measure_line_extent(grayscale, line) for line in lines)
    return tuple(extent for extent in extents if extent)


def _measure_line_extent(grayscale: Image.Image, line: DetectedLine) -> LineExtent | None:
    """Return the tight extent and the word gaps of `line`, or None if it has no foreground pixels."""
    origin, length_vector, height_vector = _compute_line_rectangle(line, grayscale.size)
    corners = np.array([origin, origin + height_vector, origin + length_vector + height_vector, origin + length_vector])
    strip_width = round(_STRIP_HEIGHT * min(line.aspect_ratio, _MAX_STRIP_ASPECT_RATIO))
    quad = corners.clip(0, grayscale.size).ravel().tolist()
    strip = grayscale.transform((strip_width, _STRIP_HEIGHT), Image.Transform.QUAD, quad, Image.Resampling.BILINEAR)
    foreground = _binarize_strip(np.asarray(strip))
    columns = np.flatnonzero(foreground[_CORE_ROWS].any(0) & (foreground.mean(0) < _VERTICAL_RULE_COVERAGE))
    if not columns.size:
        return None
    top, bottom = _find_text_rows(foreground[:, columns].sum(1))
    left = columns[0]
    width = columns[-1] + 1 - left
    gap_indices = np.flatnonzero(np.diff(columns) - 1 > _MIN_WORD_GAP_RATIO * (bottom - top))
    gap_starts = (columns[gap_indices] + 1 - left) / width
    gap_ends = (columns[gap_indices + 1] - left) / width
    origin = origin + length_vector * left / strip_width + height_vector * top / _STRIP_HEIGHT
    length_vector = length_vector * width / strip_width
    height_vector = height_vector * (bottom - top) / _STRIP_HEIGHT
    return LineExtent(
        complex(*origin) / grayscale.width,
        complex(*length_vector) / grayscale.width,
        complex(*height_vector) / grayscale.width,
        tuple((float(start), float(end)) for start, end in zip(gap_starts, gap_ends, strict=True)),
    )


def _compute_line_rectangle(line: DetectedLine, image_size: tuple[int, int]) -> NDArray[np.float64]:
    """Return the rotated rectangle of `line` as a [3, 2] array in pixels: its origin, length and height vectors."""
    top_left, bottom_right = (np.array(line.box) * (image_size * 2)).reshape(2, 2)
    box_width, box_height = bottom_right - top_left
    angle = line.skew_radians + (np.pi / 2 if line.is_vertical else 0.0)
    box_length = box_height if line.is_vertical else box_width
    length = box_length / (np.cos(line.skew_radians) + abs(np.sin(line.skew_radians)) / line.aspect_ratio)
    length_vector = length * np.array([np.cos(angle), np.sin(angle)])
    height_vector = np.array([-length_vector[1], length_vector[0]]) / line.aspect_ratio
    origin = (top_left + bottom_right - length_vector - height_vector) / 2
    return np.array([origin, length_vector, height_vector])


def _binarize_strip(strip: NDArray[np.uint8]) -> NDArray[np.bool]:
    """Return the pixels of `strip` that contrast with its median level, without horizontal ruling lines."""
    background_level = int(np.median(strip[::2, ::4]))
    contrast = abs(strip.astype(np.int16) - background_level)
    peak_contrast = np.percentile(contrast[_CORE_ROWS], _PEAK_CONTRAST_PERCENTILE)
    foreground: NDArray[np.bool] = contrast > _MIN_FOREGROUND_CONTRAST_RATIO * peak_contrast
    foreground[foreground.mean(1) > _HORIZONTAL_RULE_COVERAGE] = False
    return foreground


def _find_text_rows(row_pixel_counts: NDArray[np.int64]) -> tuple[int, int]:
    """Return the (start, end) of the contiguous text rows around the densest core row, given each row's foreground."""
    densest_row = _CORE_ROWS.start + int(row_pixel_counts[_CORE_ROWS].argmax())
    empty_rows = np.flatnonzero(row_pixel_counts < _MIN_TEXT_ROW_DENSITY * row_pixel_counts[densest_row])
    start = int(empty_rows[empty_rows < densest_row].max(initial=-1)) + 1
    end = int(empty_rows[empty_rows > densest_row].min(initial=_STRIP_HEIGHT))
    return start, end
