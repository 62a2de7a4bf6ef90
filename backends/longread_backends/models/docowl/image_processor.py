"""Image preprocessing for DocOwl2."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from longread_backends.layout.geometry import Size
from longread_backends.models.image_processor import ImageProcessor, scale_to_longest_edge
from longread_backends.protocol.generation import Pixels

_MAX_TILE_COUNT = 12
_RENDER_EDGE_TILE_COUNT = 4  # The longer side of a rendered page, in tiles.
_ASPECT_RATIO_WEIGHT = 100  # The weight of a grid's aspect ratio match, relative to its size match.
_IOU_EPS = 1e-5
_TILE_GRIDS = [  # Every (rows, columns), in order of tile count.
    (row_count, tile_count // row_count)
    for tile_count in range(1, _MAX_TILE_COUNT + 1)
    for row_count in range(1, tile_count + 1)
    if not tile_count % row_count
]


@dataclass(frozen=True)
class DocOwlImageProcessor(ImageProcessor):
    """Produces two images per page: a global image of one tile, then the page resized to a grid of tiles."""

    tile_size: int

    def get_render_size(self, width: float, height: float) -> Size:
        return scale_to_longest_edge(width, height, _RENDER_EDGE_TILE_COUNT * self.tile_size)

    def preprocess_image(self, image: Image.Image) -> tuple[Pixels, ...]:
        row_count, column_count = self.select_tile_grid(*image.size)
        sizes = (self.tile_size, self.tile_size), (column_count * self.tile_size, row_count * self.tile_size)
        return tuple(np.asarray(image.resize(size, Image.Resampling.BICUBIC)) for size in sizes)

    def select_tile_grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the (rows, columns) that best match the aspect ratio and size of a `width` by `height` pixel image."""

        def score_grid(grid: tuple[int, int]) -> float:
            row_count, column_count = grid
            grid_width = column_count * self.tile_size
            grid_size = grid_width, row_count * self.tile_size
            aspect_ratio_iou = _compute_iou(grid_size, (grid_width, grid_width * height // width))
            return _ASPECT_RATIO_WEIGHT * aspect_ratio_iou + _compute_iou(grid_size, (width, height))

        return max(_TILE_GRIDS, key=score_grid)


def _compute_iou(size: Size, other_size: Size) -> float:
    """Return the intersection over union of rectangles of `size` and `other_size` with the same top left corner."""
    intersection = min(size[0], other_size[0]) * min(size[1], other_size[1])
    return intersection / (size[0] * size[1] + other_size[0] * other_size[1] - intersection + _IOU_EPS)
