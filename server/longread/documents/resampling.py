"""Bicubic downscaling with antialiasing, as Pillow's `resize` does it, in about half of the time."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from longread_backends.layout.geometry import Size
from longread_backends.protocol.generation import Pixels


def downscale_bicubic(pixels: Pixels, size: Size) -> Pixels:
    """Return `pixels` at `size` (width, height). OpenCV's `resize` does not antialias, so a filter precedes it."""
    width, height = size
    source_height, source_width = pixels.shape[:2]
    vertical = _build_cubic_kernel(source_height / height)
    horizontal = _build_cubic_kernel(source_width / width)
    filtered = cv2.sepFilter2D(pixels, -1, horizontal, vertical, borderType=cv2.BORDER_REPLICATE)
    return np.asarray(cv2.resize(filtered, size, interpolation=cv2.INTER_LINEAR), np.uint8)


def _build_cubic_kernel(reduction: float) -> NDArray[np.float32]:
    """Return Keys' cubic kernel (a = -0.5), stretched by `reduction` source pixels per output pixel. It sums to 1."""
    radius = math.ceil(2 * reduction) - 1
    distances = np.abs(np.arange(-radius, radius + 1)) / reduction
    main_lobe = np.polyval([1.5, -2.5, 0, 1], distances)
    side_lobes = np.polyval([-0.5, 2.5, -4, 2], distances)
    weights = np.where(distances < 1, main_lobe, side_lobes)
    return np.asarray(weights / weights.sum(), np.float32)
