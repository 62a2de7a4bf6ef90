"""Select the text layer lines of a block from as many of its coordinates as the model has generated."""

from collections.abc import Sequence
from itertools import accumulate

from longread_backends.layout.blocks import NON_BODY_BLOCK_TYPES
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.paragraphs import BlockRole, PageLayout
from longread_backends.layout.text_lines import TextLine

_EDGE_TOLERANCE = 0.012  # page fractions, between a generated coordinate and the text layer edge that it denotes
_MAX_PARAGRAPH_LINE_COUNT = 40  # bounds the search for a block's last line


class BlockLineSelector:
    """Tracks which lines of `layout` are not yet transcribed, and selects those of the next block.

    In all methods, `edges` is a prefix of (left, top, right, bottom) in page fractions.
    """

    def __init__(self, layout: PageLayout) -> None:
        self._layout = layout
        self._unread_indices = dict.fromkeys(range(len(layout.lines)))  # an ordered set
        self._next_index = 0  # the line after those of the last block

    def is_unread(self, line_index: int) -> bool:
        """Return whether `line_index` exists and is in no block so far."""
        return line_index in self._unread_indices

    def mark_lines_read(self, line_indices: Sequence[int]) -> None:
        """Record that the model has started a block that contains `line_indices`, which are in ascending order."""
        for index in line_indices:
            self._unread_indices.pop(index, None)
        if line_indices:
            self._next_index = line_indices[-1] + 1

    def select_lines(self, edges: Sequence[float], role: BlockRole) -> Sequence[TextLine]:
        """Return the lines of the block with `role` whose box starts with `edges`, or () if no unread line fits."""
        layout = self._layout
        start_index = self.find_start_index(edges, role)
        if start_index is None:
            return ()
        if len(edges) == 4:
            block_box = BoundingBox(*edges)
            return [line for line in layout.lines if block_box.contains_center(line.box)]
        paragraph_end, paragraph_box, _ = layout.get_paragraph(start_index)
        if len(edges) < 3 or abs(paragraph_box.right - edges[2]) <= _EDGE_TOLERANCE:
            return layout.lines[start_index:paragraph_end]
        # The right edge rules out the inferred paragraph, so find the range of lines that has this right edge.
        candidate_lines = layout.lines[start_index : start_index + _MAX_PARAGRAPH_LINE_COUNT]
        right_edges = accumulate((line.box.right for line in candidate_lines), max)
        end_indices = [
            end for end, right in enumerate(right_edges, start_index + 1) if abs(right - edges[2]) < _EDGE_TOLERANCE
        ]
        end_index = min(
            end_indices,
            key=lambda end: (not layout.is_paragraph_end(end), abs(end - paragraph_end)),
            default=paragraph_end,
        )
        return layout.lines[start_index:end_index]

    def find_start_index(self, edges: Sequence[float], role: BlockRole) -> int | None:
        """Return the index of the unread line that best fits `edges` and `role`, or None.

        Ties go to the first line after the last block.
        """
        layout = self._layout
        unread_indices = self._unread_indices
        search_order = sorted(unread_indices, key=self._next_index.__gt__)
        if len(edges) >= 2:
            indices = [index for index in search_order if abs(layout.lines[index].box.top - edges[1]) < _EDGE_TOLERANCE]
            return min(indices, key=lambda index: abs(layout.lines[index].box.left - edges[0]), default=None)
        # The model generates running headers first and footers last, whatever their order in the content stream.
        requires_same_role = role in NON_BODY_BLOCK_TYPES or role == "caption"

        def rank_mismatches(index: int) -> tuple[bool, bool, bool]:
            _, box, paragraph_role = layout.get_paragraph(index)
            has_wrong_left_edge = any(abs(box.left - left) > _EDGE_TOLERANCE for left in edges)
            has_wrong_role = requires_same_role and paragraph_role != role
            return has_wrong_left_edge, has_wrong_role, paragraph_role in NON_BODY_BLOCK_TYPES

        start_indices = (
            index for index in search_order if index - 1 not in unread_indices or layout.is_paragraph_end(index)
        )
        return min(start_indices, key=rank_mismatches, default=None)
