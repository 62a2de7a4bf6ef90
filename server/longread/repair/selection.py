"""Select a page's final blocks: keep a retry only if it validates better, then apply the repairs that need no model."""

from collections.abc import Sequence, Set

from longread.repair.planning import RegionRetry
from longread.repair.splicing import CropOutput, replace_region_blocks
from longread.repair.table_merging import merge_table_fragments
from longread.repair.text_layer_fallback import apply_text_layer_fallback, sort_new_blocks_by_text_layer
from longread.validation.output_checks import count_block_words
from longread.validation.page_validation import PageValidation
from longread.validation.reading_order import sort_by_reading_order
from longread_backends.layout.blocks import Block


def select_better_validation(current: PageValidation, candidate: PageValidation) -> PageValidation:
    """Return `candidate` if it has blocks and a lower issue weight, not merely by omitting words; else `current`."""
    is_better = (
        candidate.blocks
        and candidate.total_issue_weight < current.total_issue_weight
        and not _only_omits_uncertain_words(candidate, current)
    )
    return candidate if is_better else current


def apply_region_retry(
    validation: PageValidation, retry: RegionRetry, crop_outputs: Sequence[CropOutput]
) -> PageValidation:
    """Return the page with `crop_outputs` spliced into `retry.region` if that is better; otherwise `validation`."""
    return select_better_validation(validation, replace_region_blocks(validation, retry.region, crop_outputs))


def complete_repair(validation: PageValidation, original_blocks: Set[Block]) -> PageValidation:
    """Fall back to a trusted text layer, remove spurious blocks, merge table fragments and restore the reading order.

    `original_blocks` are the page's blocks before any region retry.
    """
    if validation.page.is_text_layer_trusted:
        validation = apply_text_layer_fallback(validation)
    validation = _remove_spurious_blocks(validation)
    validation = merge_table_fragments(validation, original_blocks)
    if validation.page.is_text_layer_trusted:
        validation = sort_new_blocks_by_text_layer(validation, original_blocks)
    return validation.with_blocks(sort_by_reading_order(validation.blocks))


def _only_omits_uncertain_words(candidate: PageValidation, current: PageValidation) -> bool:
    """Return whether `candidate` is shorter but no better otherwise. The uncertain words it omits may be correct."""
    return (
        sum(map(count_block_words, candidate.blocks)) < sum(map(count_block_words, current.blocks))
        and _sum_definite_issue_weights(candidate) >= _sum_definite_issue_weights(current)
        and candidate.confident_word_count <= current.confident_word_count
    )


def _sum_definite_issue_weights(validation: PageValidation) -> float:
    return sum(issue.weight for issue in validation.issues if not issue.is_uncertain)


def _remove_spurious_blocks(validation: PageValidation) -> PageValidation:
    """Remove the spurious blocks, unless page text would then be in no block: they may be that text, mislocated."""
    spurious_indices = {issue.block_index for issue in validation.issues if issue.is_spurious}
    if not spurious_indices:
        return validation
    filtered = validation.with_blocks(
        [block for index, block in enumerate(validation.blocks) if index not in spurious_indices]
    )
    return validation if any(issue.block_index is None for issue in filtered.issues) else filtered
