"""Predict the coordinates that the model will generate for a text layer box, calibrated on its earlier output."""

from collections import Counter, deque
from statistics import fmean

from longread_backends.layout.geometry import BoundingBox, Size

_SAME_EDGE_TOLERANCE = 0.7  # grid units; closer edges belong to the same margin
_MAX_ERROR = 3  # units of the reference grid; a larger error means that the model's box encloses other content
_REFERENCE_GRID_EXTENT = 500  # grid units across the page; errors are scaled to it, since models' grids differ
_PRIOR_OFFSETS = (-0.2, 0.0, 0.2, 0.0)  # grid units, for left, top, right and bottom; each counts as one observation
_MAX_OBSERVATION_COUNT = 24  # per side


class CoordinateCalibrator:
    """Learns, for each side of a box, how the model's coordinates differ from the text layer's."""

    def __init__(self, grid_size: Size) -> None:
        self._grid_extents = grid_size * 2
        # For each side, (text layer edge, generated coordinate) in grid units.
        self._observations: list[deque[tuple[float, int]]] = [deque(maxlen=_MAX_OBSERVATION_COUNT) for _ in range(4)]

    def record_observation(self, box: BoundingBox, coordinates: tuple[int, ...]) -> None:
        """Record that the model generated `coordinates` (grid units) for `box` (page fractions), ignoring outliers."""
        sides = zip(self._observations, box, coordinates, self._grid_extents, strict=True)
        for observations, edge, coordinate, extent in sides:
            if abs(edge * extent - coordinate) < _MAX_ERROR * extent / _REFERENCE_GRID_EXTENT:
                observations.append((edge * extent, coordinate))

    def predict_coordinates(self, box: BoundingBox) -> list[int]:
        """Return the four grid coordinates that the model is expected to generate for `box` (page fractions)."""
        return [self._predict_coordinate(side, edge * self._grid_extents[side]) for side, edge in enumerate(box)]

    def _predict_coordinate(self, side_index: int, edge: float) -> int:
        """Return the most common coordinate observed for `edge` (grid units), or else `edge` plus the mean offset."""
        observations = self._observations[side_index]
        matching_coordinates = [
            coordinate
            for observed_edge, coordinate in reversed(observations)
            if abs(observed_edge - edge) < _SAME_EDGE_TOLERANCE
        ]
        if matching_coordinates:
            return Counter(matching_coordinates).most_common(1)[0][0]
        offsets = (coordinate - observed_edge for observed_edge, coordinate in observations)
        mean_offset = fmean([_PRIOR_OFFSETS[side_index], *offsets])
        return min(self._grid_extents[side_index], max(0, round(edge + mean_offset)))
