"""The result type of all page checks."""

from typing import NamedTuple

from longread_backends.layout.geometry import BoundingBox


class ValidationIssue(NamedTuple):
    """One failed check, either of a block or of the page as a whole."""

    reason: str  # An actionable sentence for the end user. It never quotes the text layer, which may be hidden.
    weight: float  # The approximate number of words affected.
    boxes: tuple[BoundingBox, ...] = ()  # The areas to recognize again.
    block_index: int | None = None  # None if no single block is at fault, as for text that is in no block.
    is_spurious: bool = False  # The block corresponds to nothing on the page.
    is_uncertain: bool = False  # The evidence is weak, and the block may be correct.
