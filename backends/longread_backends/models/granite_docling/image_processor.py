"""Image preprocessing for granite-docling, matching its training data."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from longread_backends.layout.geometry import Size
from longread_backends.models.image_processor import ImageProcessor, scale_to_longest_edge
from longread_backends.protocol.generation import Pixels

_PIXELS_PER_POINT = 2  # 144 dpi
_MIN_RENDER_EDGE_RATIO = 0.7  # The minimum longer side of a rendered page, as a fraction of `longest_edge`.


@dataclass(frozen=True)
class GraniteDoclingImageProcessor(ImageProcessor):
    """Scales the longer side to `longest_edge` pixels, then stretches each side to a multiple of `tile_size`.

    Pages are rendered at 144 dpi and upscaled. With sharper glyphs, the model omits lines, hallucinates and loops.
    """

    longest_edge: int
    tile_size: int

    def get_render_size(self, width: float, height: float) -> Size:
        min_edge = _MIN_RENDER_EDGE_RATIO * self.longest_edge
        render_edge = min(max(_PIXELS_PER_POINT * max(width, height), min_edge), self.longest_edge)
        return scale_to_longest_edge(width, height, render_edge)

    def preprocess_image(self, image: Image.Image) -> tuple[Pixels, ...]:
        resized_size = self._get_resized_size(*image.size)
        width, height = (math.ceil(side / self.tile_size) * self.tile_size for side in resized_size)
        resized = image.resize(resized_size, Image.Resampling.LANCZOS)
        return (np.asarray(resized.resize((width, height), Image.Resampling.LANCZOS)),)

    def _get_resized_size(self, width: int, height: int) -> Size:
        """Scale the longer of `width` and `height` to `longest_edge`. An odd shorter side is increased by 1."""
        aspect_ratio = width / height
        shorter_edge = int(self.longest_edge / aspect_ratio if width >= height else self.longest_edge * aspect_ratio)
        shorter_edge = max(1, shorter_edge + shorter_edge % 2)
        return (self.longest_edge, shorter_edge) if width >= height else (shorter_edge, self.longest_edge)
