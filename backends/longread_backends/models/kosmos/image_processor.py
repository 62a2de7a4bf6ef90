"""Image preprocessing for KOSMOS-2.5, whose encoder takes a grid of at most `max_patches` patches."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from longread_backends.layout.geometry import Size
from longread_backends.models.image_processor import ImageProcessor
from longread_backends.models.kosmos.config import PATCH_SIZE
from longread_backends.protocol.generation import Pixels

# Both are multiples of the encoder's input area, `max_patches * PATCH_SIZE**2` pixels.
_RENDER_AREA_RATIO = 2
_MAX_IMAGE_AREA_RATIO = 8


@dataclass(frozen=True)
class KosmosImageProcessor(ImageProcessor):
    """Downscales only oversized images, because the encoder standardizes an image before resizing it to patches."""

    max_patches: int

    def get_render_size(self, width: float, height: float) -> Size:
        return self._scale_to_area(width, height, _RENDER_AREA_RATIO)

    def preprocess_image(self, image: Image.Image) -> tuple[Pixels, ...]:
        if image.width * image.height > _MAX_IMAGE_AREA_RATIO * self.max_patches * PATCH_SIZE**2:
            image = image.resize(self._scale_to_area(*image.size, _MAX_IMAGE_AREA_RATIO), Image.Resampling.BILINEAR)
        return (np.asarray(image),)

    def get_resized_size(self, width: int, height: int) -> Size:
        """Return the pixel size, in whole patches, to which the encoder resizes an image of `width` by `height`.

        Row and column position IDs start at 1, so each side has at most `max_patches - 1` patches.
        """
        scale = math.sqrt(self.max_patches * (PATCH_SIZE / height) * (PATCH_SIZE / width))
        column_count, row_count = (
            min(max(math.floor(scale * side / PATCH_SIZE), 1), self.max_patches - 1) for side in (width, height)
        )
        return column_count * PATCH_SIZE, row_count * PATCH_SIZE

    def _scale_to_area(self, width: float, height: float, area_ratio: int) -> Size:
        """Scale `width` by `height` to `area_ratio` times the encoder's input area, and return the size in pixels."""
        scale = PATCH_SIZE * math.sqrt(area_ratio * self.max_patches / (width * height))
        max_edge = self.max_patches * PATCH_SIZE
        scaled_width, scaled_height = (min(max(1, round(side * scale)), max_edge) for side in (width, height))
        return scaled_width, scaled_height
