"""Image preprocessing for DAN, which was trained on pages at 150 dpi."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from longread_backends.layout.geometry import Size
from longread_backends.models.image_processor import ImageProcessor, scale_size
from longread_backends.protocol.generation import Pixels

MAX_IMAGE_SIZE = 2480, 1760  # Width and height in pixels of two A4 pages side by side.
_PIXELS_PER_POINT = 150 / 72
_MIN_EDGE_PIXELS = 64  # An instance norm needs more than one spatial position.
_HORIZONTAL_STRIDE_PIXELS = 8
_VERTICAL_STRIDE_PIXELS = 32


def count_image_tokens(width: int, height: int) -> int:
    """Return the number of feature vectors that the encoder produces for an image of `width` by `height` pixels."""
    return math.ceil(width / _HORIZONTAL_STRIDE_PIXELS) * math.ceil(height / _VERTICAL_STRIDE_PIXELS)


@dataclass(frozen=True)
class DanImageProcessor(ImageProcessor):
    """Pads a small image with white. One above `MAX_IMAGE_SIZE` is assumed to have a higher dpi, and is downscaled."""

    def get_render_size(self, width: float, height: float) -> Size:
        return _fit_to_max_size(width * _PIXELS_PER_POINT, height * _PIXELS_PER_POINT)

    def preprocess_image(self, image: Image.Image) -> tuple[Pixels, ...]:
        pixels = np.asarray(image.resize(_fit_to_max_size(*image.size), Image.Resampling.BILINEAR))
        padding = [(0, max(0, _MIN_EDGE_PIXELS - side)) for side in pixels.shape[:2]]
        return (np.pad(pixels, [*padding, (0, 0)], constant_values=255),)


def _fit_to_max_size(width: float, height: float) -> Size:
    """Return `width` and `height` in whole pixels, scaled down proportionally if they exceed `MAX_IMAGE_SIZE`."""
    return scale_size(width, height, min(1, MAX_IMAGE_SIZE[0] / width, MAX_IMAGE_SIZE[1] / height))
