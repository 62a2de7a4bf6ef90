"""Detect whether and where a rendered page has visible content."""

import math
from collections.abc import Iterable
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from longread_backends.layout.geometry import BoundingBox

type GrayscalePixels = NDArray[np.uint8]  # [_GRAYSCALE_SIDE, _GRAYSCALE_SIDE], covering the whole page
type ForegroundMask = NDArray[np.bool]  # [_MASK_SIDE, _MASK_SIDE], covering the whole page

# In levels out of 255.
MIN_VISIBLE_CONTRAST = 16
_MIN_FOREGROUND_CONTRAST = 48

_GRAYSCALE_SIDE = 1024  # pixels
_MASK_SIDE = 128  # cells
_IGNORED_BORDER = 0.025  # of the page, on each side; scans have shadows there


def has_foreground(image: Image.Image) -> bool:
    """Return whether any channel of the RGB `image` spans `MIN_VISIBLE_CONTRAST` levels, so even a faint mark counts.

    The outermost pixels are excluded, because the page may cover them only in part.
    """
    interior = image.crop((1, 1, image.width - 1, image.height - 1)) if min(image.size) > 2 else image
    return bool(np.ptp(interior.getextrema(), axis=1).max() >= MIN_VISIBLE_CONTRAST)


def to_grayscale_square(image: Image.Image) -> GrayscalePixels:
    """Resize `image`, whatever its aspect ratio, to a grayscale square that boxes in page fractions can index."""
    factors = max(1, image.width // _GRAYSCALE_SIDE), max(1, image.height // _GRAYSCALE_SIDE)
    reduced = image.reduce(factors) if max(factors) > 1 else image
    # Nearest-neighbor sampling is used only where it skips no row or column.
    resampling = Image.Resampling.NEAREST if max(reduced.size) == _GRAYSCALE_SIDE else Image.Resampling.BILINEAR
    return np.asarray(reduced.convert("L").resize((_GRAYSCALE_SIDE, _GRAYSCALE_SIDE), resampling))


def compute_foreground_mask(grayscale: GrayscalePixels) -> ForegroundMask:
    """Return the cells of `grayscale` whose contrast reaches `_MIN_FOREGROUND_CONTRAST`, except at the page's border.

    Because the test is local contrast, a tinted or dark background is not foreground.
    """
    cell_size = _GRAYSCALE_SIDE // _MASK_SIDE
    bands = grayscale.reshape(_MASK_SIDE, cell_size, _GRAYSCALE_SIDE)
    # Transposed, because NumPy is slow to reduce a short last axis.
    maxima = bands.max(1).T.copy().reshape(_MASK_SIDE, cell_size, _MASK_SIDE)
    minima = bands.min(1).T.copy().reshape(_MASK_SIDE, cell_size, _MASK_SIDE)
    mask: ForegroundMask = (maxima.max(1) - minima.min(1)).T >= _MIN_FOREGROUND_CONTRAST
    interior_box = BoundingBox(_IGNORED_BORDER, _IGNORED_BORDER, 1 - _IGNORED_BORDER, 1 - _IGNORED_BORDER)
    return mask & rasterize_boxes([interior_box])


def erode_mask(mask: ForegroundMask) -> ForegroundMask:
    """Keep the top left cell of each fully set 2x2 square of `mask`. This removes most ruling lines and specks."""
    vertical_pairs = mask & np.roll(mask, -1, 0)
    return vertical_pairs & np.roll(vertical_pairs, -1, 1)


def compute_mask_box(mask: ForegroundMask) -> BoundingBox:
    """Return the box, in page fractions, around a non-empty eroded `mask`.

    The box extends one more cell to the right and down, to cover what `erode_mask` removed there.
    """
    rows, columns = np.nonzero(mask)
    edges = columns.min(), rows.min(), columns.max() + 2, rows.max() + 2
    return BoundingBox(*(min(1, int(edge) / _MASK_SIDE) for edge in edges))


def rasterize_boxes(boxes: Iterable[BoundingBox], margin_cells: int = 0) -> ForegroundMask:
    """Return a mask of the cells that `boxes` (page fractions) overlap when expanded by `margin_cells`."""
    mask = np.zeros((_MASK_SIDE, _MASK_SIDE), bool)
    edges = np.fromiter(chain.from_iterable(boxes), float).reshape(-1, 4) * _MASK_SIDE
    edges = np.hstack([np.floor(edges[:, :2]) - margin_cells, np.ceil(edges[:, 2:]) + margin_cells]).clip(0, _MASK_SIDE)
    for left, top, right, bottom in edges.astype(int).tolist():
        mask[top:bottom, left:right] = True
    return mask


def get_box_slices(box: BoundingBox, side_length: int, margin: int = 0) -> tuple[slice, slice]:
    """Return the row and column slices that `box` (page fractions) overlaps in a square array of `side_length`.

    `margin` adds that many elements on each side, and may be negative.
    """
    left, top, right, bottom = box
    rows = slice(max(0, math.floor(top * side_length) - margin), max(0, math.ceil(bottom * side_length) + margin))
    columns = slice(max(0, math.floor(left * side_length) - margin), max(0, math.ceil(right * side_length) + margin))
    return rows, columns
