"""Detect text lines and the page orientation in an image with RapidOCR. Its recognized text is never output."""

import cmath
import math
from collections.abc import Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from longread.documents.raster import DetectedLine, PageOrientation
from longread_backends.layout.geometry import BoundingBox, Size
from longread_backends.models.image_processor import scale_to_longest_edge

_DETECTION_LONGEST_EDGE = 960  # pixels
_MIN_DETECTION_EDGE = 64  # pixels; a narrower image is padded to this
_SAMPLE_ASPECT_RATIO = 7  # the maximum length of a sample, in line heights
_MIN_SAMPLE_HEIGHT = 2  # pixels
_HIGH_CONFIDENCE = 0.93  # A recognition score above this needs no second orientation, and is reliable as an OCR sample.
_MAX_OCR_SAMPLE_COUNT = 10  # lines that are recognized for comparison with the model's output

_MIN_ORIENTED_ASPECT_RATIO = 2  # Only a longer box indicates the direction of its text.
_MAX_ORIENTATION_SAMPLE_COUNT = 4  # lines that are recognized in both orientations
_MIN_ORIENTATION_SCORE_MARGIN = 0.12  # between the mean recognition scores of the two orientations
_MIN_ORIENTATION_SCORE = 0.75  # of the better orientation


class TextLineDetector:
    """Runs RapidOCR's detection and recognition models, which are loaded on first use."""

    @cached_property
    def _ocr_engine(self) -> Any:
        from rapidocr import RapidOCR  # The import takes a second, and most PDFs never need it.

        settings = {
            "Global.log_level": "critical",
            "Global.use_cls": False,  # Recognition scores indicate the orientation better than the classifier does.
            "Global.use_preprocess_img": False,
            "Global.use_vertical_padding": False,
            "Det.limit_side_len": _MIN_DETECTION_EDGE,
            "EngineConfig.onnxruntime.intra_op_num_threads": 1,
        }
        return RapidOCR(params=settings)

    def detect_lines(self, image: Image.Image) -> tuple[DetectedLine, ...]:
        """Return the text lines in `image`, with boxes in fractions of its size."""
        size = scale_to_longest_edge(*image.size, _DETECTION_LONGEST_EDGE)
        padded_image = Image.new("RGB", (max(size[0], _MIN_DETECTION_EDGE), max(size[1], _MIN_DETECTION_EDGE)), "white")
        padded_image.paste(image.resize(size, Image.Resampling.BILINEAR, reducing_gap=2))
        result = self._ocr_engine(padded_image, use_det=True, use_rec=False)
        if getattr(result, "boxes", None) is None:
            return ()
        return tuple(_build_detected_line(corners, size) for corners in result.boxes)

    def detect_orientation(self, image: Image.Image, lines: Sequence[DetectedLine]) -> PageOrientation:
        """Return the rotation that makes `image` upright, by recognizing samples of `lines` in both directions.

        If the scores are inconclusive, the result has a fallback rotation. Horizontal lines then stay unrotated.
        Upright columns, as in Japanese, are recognized in neither direction.
        """
        long_lines = [line for line in lines if line.aspect_ratio > _MIN_ORIENTED_ASPECT_RATIO]
        long_lines.sort(key=lambda line: -line.aspect_ratio)
        vertical_length = sum(line.aspect_ratio for line in long_lines if line.is_vertical)
        is_vertical = 2 * vertical_length > sum(line.aspect_ratio for line in long_lines)
        sample_lines = [line for line in long_lines if line.is_vertical == is_vertical][:_MAX_ORIENTATION_SAMPLE_COUNT]
        samples = [_crop_line_sample(image, line) for line in sample_lines]
        if not samples:
            return PageOrientation(0)
        score = fmean(self._recognize_text(sample)[1] for sample in samples)
        flipped_score = 0.0
        if score <= _HIGH_CONFIDENCE:
            flipped_score = fmean(self._recognize_text(sample.rotate(180))[1] for sample in samples)
        quarter_turns = 1 if is_vertical else 0
        if flipped_score > score:
            quarter_turns += 2
        is_legible = max(score, flipped_score) > _MIN_ORIENTATION_SCORE
        if is_legible and abs(score - flipped_score) > _MIN_ORIENTATION_SCORE_MARGIN:
            return PageOrientation(quarter_turns)
        if is_vertical:
            return PageOrientation(quarter_turns, (quarter_turns + 2) % 4)
        return PageOrientation(0, 2 if quarter_turns else None)

    def recognize_samples(self, image: Image.Image, lines: Sequence[DetectedLine]) -> tuple[DetectedLine, ...]:
        """Return `lines` with `ocr_sample` set for a few long, evenly spaced lines of the upright `image`.

        Only confident samples are kept, without their first and last characters, which the crop may have cut.
        """
        long_lines = [line for line in lines if line.aspect_ratio > _SAMPLE_ASPECT_RATIO and not line.is_vertical]
        stride = math.ceil(len(long_lines) / _MAX_OCR_SAMPLE_COUNT) or 1
        results = {line: self._recognize_text(_crop_line_sample(image, line)) for line in long_lines[::stride]}
        text_by_line = {line: text[1:-1] for line, (text, score) in results.items() if score > _HIGH_CONFIDENCE}
        return tuple(line._replace(ocr_sample=text_by_line.get(line, "")) for line in lines)

    def _recognize_text(self, sample: Image.Image) -> tuple[str, float]:
        """Return the text of a one-line image and its score from 0 to 1, or ("", 0) if nothing is recognized."""
        result = self._ocr_engine(sample, use_det=False, use_rec=True)
        return (result.txts[0], float(result.scores[0])) if getattr(result, "txts", None) else ("", 0)


def _build_detected_line(corners: NDArray[Any], image_size: Size) -> DetectedLine:
    """Convert a [4, 2] quadrilateral, in pixels of `image_size` and clockwise from the top left, to a line."""
    width = max(1.0, float(np.linalg.norm(corners[1] - corners[0])))
    height = max(1.0, float(np.linalg.norm(corners[3] - corners[0])))
    is_vertical = height > width
    edges = (np.array([corners.min(0), corners.max(0)]) / image_size).clip(0, 1)
    long_side = complex(*(corners[3 if is_vertical else 1] - corners[0]))
    skew_radians = (cmath.phase(long_side) + math.pi / 4) % (math.pi / 2) - math.pi / 4
    aspect_ratio = max(width / height, height / width)
    return DetectedLine(BoundingBox(*edges.ravel().tolist()), aspect_ratio, is_vertical, skew_radians)


def _crop_line_sample(image: Image.Image, line: DetectedLine) -> Image.Image:
    """Return the middle of `line` as a horizontal, contrast-stretched image.

    The middle is used because even a skewed line passes through the center of its box.
    """
    left, top, right, bottom = (edge * extent for edge, extent in zip(line.box, image.size * 2, strict=True))
    x, y = (left + right) / 2, (top + bottom) / 2
    line_height = max(_MIN_SAMPLE_HEIGHT, max(right - left, bottom - top) / line.aspect_ratio)
    sample_length = line_height * min(line.aspect_ratio, _SAMPLE_ASPECT_RATIO)
    width, height = (line_height, sample_length) if line.is_vertical else (sample_length, line_height)
    sample = image.crop((x - width / 2, y - height / 2, x + width / 2, y + height / 2))
    return ImageOps.autocontrast(sample.rotate(90 if line.is_vertical else 0, expand=True))
