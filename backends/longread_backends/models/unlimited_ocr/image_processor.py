"""Image preprocessing for Unlimited-OCR's two modes.

Base mode pads the whole page to a gray square, the base image. Gundam mode precedes the base image with a tiled image:
the page resized to a grid of square tiles.
"""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from longread_backends.layout.geometry import Size
from longread_backends.models.image_processor import ImageProcessor, scale_to_longest_edge
from longread_backends.protocol.generation import Pixels

BASE_SIZE = 1024  # Pixels per side of the base image.
TILE_SIZE = 640  # Pixels per side of a tile.
PIXELS_PER_TOKEN = 64  # Along each axis.
BASE_TOKEN_COUNT = 273  # `count_image_tokens` of a base image.

_PIXELS_PER_POINT = 300 / 72
_MAX_RASTER_EDGE_PIXELS = 5120  # Pages larger than A3 are rasterized at less than 300 dpi.
_MUPDF_ROUNDING_TOLERANCE_PIXELS = 1e-3
_MIN_TILE_COUNT = 2
_MAX_TILE_COUNT = 32
_MAX_TIE_BREAK_AREA_RATIO = 2  # The area of a tile grid divided by the area of the image.
_PADDING_PIXEL_VALUE = 127


@dataclass(frozen=True)
class UnlimitedOcrImageProcessor(ImageProcessor):
    """Gundam mode if `use_tiles`, and base mode otherwise."""

    use_tiles: bool

    def get_render_size(self, width: float, height: float) -> Size:
        scale = self.get_raster_scale(width, height)
        if self.use_tiles:
            return _compute_raster_size(width, height, scale)
        # Round the size from upstream's raster size, even if `_MAX_RASTER_EDGE_PIXELS` makes the actual raster smaller.
        upstream_raster_size = _compute_raster_size(width, height, max(scale, _PIXELS_PER_POINT))
        return scale_to_longest_edge(*upstream_raster_size, BASE_SIZE)

    def get_raster_scale(self, width: float, height: float) -> float:
        """Return the scale for 300 dpi, clamped to a longest edge from `BASE_SIZE` to `_MAX_RASTER_EDGE_PIXELS`.

        Upstream rasterizes at 300 dpi in both modes. Rasterizing at the render size would give sharper glyphs.
        """
        longest_edge = max(width, height)
        return min(max(_PIXELS_PER_POINT, BASE_SIZE / longest_edge), _MAX_RASTER_EDGE_PIXELS / longest_edge)

    def preprocess_image(self, image: Image.Image) -> tuple[Pixels, ...]:
        """Return the base image, preceded by the tiled image if `use_tiles` and `image` is larger than one tile."""
        width, height = scale_to_longest_edge(*image.size, BASE_SIZE)
        resized = image if image.size == (width, height) else image.resize((width, height), Image.Resampling.BICUBIC)
        # Upstream centers with `ImageOps.pad`, which rounds half to even, whereas transformers rounds down.
        left, top = (round((BASE_SIZE - side) / 2) for side in (width, height))
        base_image = np.full((BASE_SIZE, BASE_SIZE, 3), _PADDING_PIXEL_VALUE, np.uint8)
        base_image[top : top + height, left : left + width] = np.asarray(resized)
        if not self.use_tiles or max(image.size) <= TILE_SIZE:
            return (base_image,)
        column_count, row_count = _select_tile_grid(*image.size)
        tiled_image = image.resize((column_count * TILE_SIZE, row_count * TILE_SIZE), Image.Resampling.BICUBIC)
        return np.asarray(tiled_image), base_image


def is_base_image(image: Pixels) -> bool:
    return image.shape[:2] == (BASE_SIZE, BASE_SIZE)


def count_image_tokens(image: Pixels) -> int:
    """Return the token count of `image`: its grid, a newline per row and, for a base image, a page separator."""
    row_count, column_count = (side // PIXELS_PER_TOKEN for side in image.shape[:2])
    separator_count = 1 if is_base_image(image) else 0
    return int(row_count * (column_count + 1)) + separator_count


def _compute_raster_size(width: float, height: float, scale: float) -> Size:
    """Return the pixel size of MuPDF's raster of a `width` by `height` point page at `scale`. MuPDF rounds up."""
    raster_width, raster_height = (
        max(1, math.ceil(side * scale - _MUPDF_ROUNDING_TOLERANCE_PIXELS)) for side in (width, height)
    )
    return raster_width, raster_height


def _select_tile_grid(width: int, height: int) -> tuple[int, int]:
    """Return the (columns, rows) of the tile grid whose aspect ratio is closest to `width / height`.

    Ties go to the largest grid with less than `_MAX_TIE_BREAK_AREA_RATIO` times the image area, or else the smallest.
    """
    counts = range(1, _MAX_TILE_COUNT + 1)
    grids = [(x, y) for x in counts for y in counts if _MIN_TILE_COUNT <= x * y <= _MAX_TILE_COUNT]
    grids.sort(key=math.prod)
    aspect_errors = [abs(width / height - x / y) for x, y in grids]
    min_error = min(aspect_errors)
    smallest_grid, *larger_grids = (
        grid for grid, error in zip(grids, aspect_errors, strict=True) if error == min_error
    )
    max_area = _MAX_TIE_BREAK_AREA_RATIO * width * height
    eligible_grids = [grid for grid in larger_grids if math.prod(grid) * TILE_SIZE**2 < max_area]
    return eligible_grids[-1] if eligible_grids else smallest_grid
