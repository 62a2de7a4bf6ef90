"""The interface that sizes and preprocesses page images for a model."""

from typing import Protocol

from PIL.Image import Image

from longread_backends.layout.geometry import Size
from longread_backends.protocol.generation import Pixels


class ImageProcessor(Protocol):
    """A model's image preprocessing. Instances are sent to the render workers, so they must be small and picklable."""

    def get_render_size(self, width: float, height: float) -> Size:
        """Return the (width, height) in pixels at which to render a page of `width` by `height` points."""

    def get_raster_scale(self, width: float, height: float) -> float | None:
        """Return the pixels per point at which to rasterize a page of `width` by `height` points.

        The raster is then downscaled to `get_render_size`. None means to rasterize directly at that size.
        """
        return None

    def preprocess_image(self, image: Image) -> tuple[Pixels, ...]:
        """Convert one RGB page `image` of any size to the model's input images, each [height, width, 3] in uint8."""


def scale_size(width: float, height: float, scale: float) -> Size:
    """Return `width` and `height` multiplied by `scale`, each rounded to a whole number of at least 1 pixel."""
    return max(1, round(width * scale)), max(1, round(height * scale))


def scale_to_longest_edge(width: float, height: float, longest_edge: float) -> Size:
    """Return the pixel size with the aspect ratio of `width` by `height` whose longer side is `longest_edge`."""
    return scale_size(width, height, longest_edge / max(width, height))
