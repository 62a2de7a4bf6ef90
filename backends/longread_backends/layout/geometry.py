"""Axis-aligned bounding boxes and their geometry. The origin is at the top left, and y increases downwards."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

type Size = tuple[int, int]  # (width, height)


class BoundingBox(NamedTuple):
    """A rectangle on the page as a viewer displays it. Backends use fractions of the page's width and height."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def from_corners(cls, coordinates: Sequence[float]) -> Self:
        """Build a box from `coordinates` (x1, y1, x2, y2), which are two opposite corners in either order."""
        left, right = sorted(coordinates[0:4:2])
        top, bottom = sorted(coordinates[1:4:2])
        return cls(left, top, right, bottom)

    @classmethod
    def enclosing_bbox(cls, boxes: Iterable[Self]) -> Self:
        """Return the smallest box that contains all `boxes`. Raise ValueError if there are none."""
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))

    def contains_center(self, other: Self) -> bool:
        """Return whether the center of `other` is inside this box or on its edge."""
        left, top, right, bottom = other
        return self.left <= (left + right) / 2 <= self.right and self.top <= (top + bottom) / 2 <= self.bottom


FULL_PAGE_BOX = BoundingBox(0, 0, 1, 1)


def compute_area(box: BoundingBox) -> float:
    """Return the area of `box`, or 0 if its edges are inverted."""
    return max(0, box.right - box.left) * max(0, box.bottom - box.top)


def intersect_boxes(first: BoundingBox, second: BoundingBox) -> BoundingBox:
    """Return the intersection of two boxes. If they are disjoint, its edges are inverted and its area is 0."""
    return BoundingBox(*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:]))


def compute_overlap_ratio(first: BoundingBox, second: BoundingBox) -> float:
    """Return the area of the intersection divided by that of the smaller box, or 0 if either box is empty."""
    return compute_area(intersect_boxes(first, second)) / (min(compute_area(first), compute_area(second)) or 1)


def expand_box(box: BoundingBox, margin: float) -> BoundingBox:
    """Move each edge of `box` outwards by `margin` and clip the result to the page. Units are page fractions."""
    expanded_box = BoundingBox(box.left - margin, box.top - margin, box.right + margin, box.bottom + margin)
    return intersect_boxes(expanded_box, FULL_PAGE_BOX)


def to_absolute_box(box: BoundingBox, reference_box: BoundingBox) -> BoundingBox:
    """Convert `box` from fractions of `reference_box` to the coordinate system that `reference_box` is in."""
    origins = reference_box[:2] * 2
    scales = (reference_box.right - reference_box.left, reference_box.bottom - reference_box.top) * 2
    return BoundingBox(*(origin + edge * scale for edge, origin, scale in zip(box, origins, scales, strict=True)))


def to_relative_box(box: BoundingBox, reference_box: BoundingBox) -> BoundingBox:
    """Convert `box` to fractions of `reference_box`. This is the inverse of `to_absolute_box`."""
    origins = reference_box[:2] * 2
    scales = (reference_box.right - reference_box.left, reference_box.bottom - reference_box.top) * 2
    return BoundingBox(*((edge - origin) / scale for edge, origin, scale in zip(box, origins, scales, strict=True)))


def rotate_box(box: BoundingBox, quarter_turns: int) -> BoundingBox:
    """Return `box`, in page fractions, after the page is rotated counterclockwise by `quarter_turns` * 90 degrees."""
    for _ in range(quarter_turns % 4):
        box = BoundingBox(box.top, 1 - box.right, box.bottom, 1 - box.left)
    return box


def compute_containment_matrix(
    outer_boxes: Iterable[BoundingBox], inner_boxes: Iterable[BoundingBox]
) -> NDArray[np.bool]:
    """Return a [outer_count, inner_count] matrix that is true where the outer box contains the inner box's center."""
    outer_edges = np.fromiter(chain.from_iterable(outer_boxes), float).reshape(-1, 4)
    inner_edges = np.fromiter(chain.from_iterable(inner_boxes), float).reshape(-1, 4)
    centers = (inner_edges[:, :2] + inner_edges[:, 2:]) / 2
    is_inside: NDArray[np.bool] = (outer_edges[:, None, :2] <= centers) & (centers <= outer_edges[:, None, 2:])
    return is_inside[..., 0] & is_inside[..., 1]


def compute_intersection_areas(
    first_boxes: Sequence[BoundingBox], second_boxes: Sequence[BoundingBox] | NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return the intersection area of every pair of boxes, with shape [len(first_boxes), len(second_boxes)]."""
    first_edges = np.asarray(first_boxes, np.float64).reshape(-1, 4)
    second_edges = np.asarray(second_boxes, np.float64).reshape(-1, 4)
    bottom_rights = np.minimum(first_edges[:, None, 2:], second_edges[:, 2:])
    top_lefts = np.maximum(first_edges[:, None, :2], second_edges[:, :2])
    areas: NDArray[np.float64] = (bottom_rights - top_lefts).clip(0).prod(2)
    return areas
