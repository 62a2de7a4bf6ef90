"""Run all checks on the blocks of one page. First outputs and repair candidates are validated identically."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from longread.documents.page_data import RenderedPage
from longread.validation.coverage import find_coverage_issues
from longread.validation.issues import ValidationIssue
from longread.validation.ocr_sampling import has_ocr_sample_mismatch
from longread.validation.output_checks import (
    REPETITION_REASON,
    count_block_words,
    find_duplicate_block_indices,
    find_repetition_loop_indices,
    get_empty_block_reason,
    get_missing_box_reason,
)
from longread.validation.reading_order import sort_by_reading_order
from longread.validation.text_layer_comparison import TextLayerComparison
from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import FULL_PAGE_BOX

_MIN_MEAN_CONFIDENCE = 0.92  # Weighted by word count, over the text that the text layer does not verify.
_MIN_CONFIDENCE_WORD_COUNT = 8  # The mean confidence of fewer words is not meaningful.
_SAMPLE_MISMATCH_REASON = (
    "Samples of the page disagree with the model's text, which may be invented or in a script that it lacks."
)
_LOW_CONFIDENCE_REASON = (
    "The model was unsure of much of the text, which may be too small, or in a script or hand that it lacks."
)


class PageValidation:
    """A page, candidate blocks for it, and the issues of those blocks, which are computed on first access.

    `decoding_warnings` maps each block that decoded abnormally, such as the last before a loop, to an issue reason.
    """

    def __init__(self, page: RenderedPage, blocks: Sequence[Block], decoding_warnings: Mapping[Block, str]) -> None:
        self.page = page
        self.blocks = blocks
        self.decoding_warnings = decoding_warnings
        self.text_layer_comparison = TextLayerComparison(page, blocks) if page.is_text_layer_trusted else None

    @property
    def applied_checks(self) -> tuple[str, ...]:
        """The public names of the checks that apply to this page, for `Page.checked`."""
        common_checks = ("ink", "repetition", "length", "empty", "order")
        if self.page.is_text_layer_trusted:
            return *common_checks, "text_layer"
        if any(line.ocr_sample for line in self.page.detected_text.lines or ()):
            return *common_checks, "probability", "samples"
        return *common_checks, "probability"

    @cached_property
    def issues(self) -> list[ValidationIssue]:
        """The page-level issues and the first issue of each block. Reading order is checked only if all else passes."""
        issues = [
            *(self.text_layer_comparison.find_issues() if self.text_layer_comparison else ()),
            *find_coverage_issues(self.page, self.blocks),
            *self._find_duplicate_issues(),
            *self._find_unverified_block_issues(),
        ]
        if not self.blocks and not issues:
            issues = [ValidationIssue("The page has ink, but the model wrote nothing for it.", 1, (FULL_PAGE_BOX,))]
        if not issues and sort_by_reading_order(self.blocks) != list(self.blocks):
            return [ValidationIssue("Some blocks come after others that lie below them.", 0)]
        first_by_block = {issue.block_index: issue for issue in reversed(issues)}
        return [issue for issue in issues if issue.block_index is None or first_by_block[issue.block_index] is issue]

    @cached_property
    def invalid_block_indices(self) -> set[int]:
        """The indices of the blocks that have an issue."""
        return {issue.block_index for issue in self.issues if issue.block_index is not None}

    @property
    def total_issue_weight(self) -> float:
        return sum(issue.weight for issue in self.issues)

    @property
    def valid_word_count(self) -> int:
        """The number of words in the blocks that have no issue."""
        return sum(map(count_block_words, self._iter_valid_blocks()))

    @property
    def confident_word_count(self) -> int:
        """`valid_word_count` without low-confidence blocks, of which a valid page may have a few."""
        return sum(
            count_block_words(block)
            for block in self._iter_valid_blocks()
            if not _has_low_confidence([block], min_word_count=1)
        )

    @property
    def issue_weight_ratio(self) -> float:
        """The approximate ratio of the page's words that issues affect, from 0 to 1."""
        return self.total_issue_weight / (self.total_issue_weight + self.valid_word_count or 1)

    def with_blocks(self, blocks: Sequence[Block]) -> "PageValidation":
        """Return a new validation of `blocks`, for the same page and decoding warnings."""
        return PageValidation(self.page, blocks, self.decoding_warnings)

    def is_covered_by_text_layer(self, block_index: int) -> bool:
        """Return whether a trusted text layer has words in the block's box and can verify it, matching or not."""
        return bool(
            self.text_layer_comparison
            and self.text_layer_comparison.words_by_block[block_index]
            and self.text_layer_comparison.can_verify_block(block_index)
        )

    def _iter_valid_blocks(self) -> Iterator[Block]:
        return (block for index, block in enumerate(self.blocks) if index not in self.invalid_block_indices)

    def _find_duplicate_issues(self) -> Iterator[ValidationIssue]:
        for index in find_duplicate_block_indices(self.blocks):
            yield ValidationIssue(REPETITION_REASON, count_block_words(self.blocks[index]), (), index, is_spurious=True)

    def _find_unverified_block_issues(self) -> Iterator[ValidationIssue]:
        """Yield the issues of the blocks that the text layer does not cover.

        Covered blocks are exempt: if the text layer agrees, repetition and low confidence are irrelevant.
        """
        loop_indices = set(find_repetition_loop_indices(self.blocks))
        unverified_blocks = {
            index: block for index, block in enumerate(self.blocks) if not self.is_covered_by_text_layer(index)
        }
        is_page_confidence_low = _has_low_confidence([block for block in unverified_blocks.values() if block.text])
        has_sample_mismatch = has_ocr_sample_mismatch(self.page.detected_text.lines or (), self.blocks)
        for index, block in unverified_blocks.items():
            boxes = (block.box,) if block.box else ()
            if reason := self._get_definite_issue_reason(block, is_in_loop=index in loop_indices):
                yield ValidationIssue(reason, count_block_words(block), boxes, index)
            elif block.text and has_sample_mismatch:
                yield ValidationIssue(
                    _SAMPLE_MISMATCH_REASON, count_block_words(block), boxes, index, is_uncertain=True
                )
            elif block.text and is_page_confidence_low and _has_low_confidence([block], min_word_count=1):
                yield ValidationIssue(_LOW_CONFIDENCE_REASON, count_block_words(block), boxes, index, is_uncertain=True)

    def _get_definite_issue_reason(self, block: Block, *, is_in_loop: bool) -> str | None:
        """Return the reason if `block` has a decoding warning, is empty, is in a loop or lacks a box on a scan."""
        if reason := self.decoding_warnings.get(block) or get_empty_block_reason(block):
            return reason
        if is_in_loop:
            return REPETITION_REASON
        return None if self.page.is_text_layer_trusted else get_missing_box_reason(block)


def _has_low_confidence(blocks: Sequence[Block], min_word_count: int = _MIN_CONFIDENCE_WORD_COUNT) -> bool:
    """Return whether `blocks` have at least `min_word_count` scored words, and their mean confidence is too low."""
    scores = [(count_block_words(block), block.confidence) for block in blocks if block.confidence is not None]
    total_word_count = sum(word_count for word_count, _ in scores)
    weighted_confidence = sum(word_count * confidence for word_count, confidence in scores)
    return total_word_count >= min_word_count and weighted_confidence < _MIN_MEAN_CONFIDENCE * total_word_count
