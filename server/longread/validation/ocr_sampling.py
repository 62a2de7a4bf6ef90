"""Compare blocks with a few text samples from a second recognizer, which detects only gross misrecognition."""

from collections.abc import Sequence

from rapidfuzz import fuzz

from longread.documents.raster import DetectedLine
from longread.validation.term_matching import normalize_alphanumeric
from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import compute_containment_matrix, expand_box

_SAMPLE_SEARCH_MARGIN = 0.02  # In page fractions; a sample is searched for in every block this close to it.
_MIN_SAMPLE_CHARACTER_COUNT = 4  # A shorter sample would match by chance.
_MIN_SAMPLE_SIMILARITY_PERCENT = 70  # Below 100, since either recognizer may misread a character.
# The page fails only if the unmatched samples exceed both this count and this ratio of the compared samples.
_MAX_UNMATCHED_SAMPLE_COUNT = 1
_MAX_UNMATCHED_SAMPLE_RATIO = 0.25


def has_ocr_sample_mismatch(detected_lines: Sequence[DetectedLine], blocks: Sequence[Block]) -> bool:
    """Return whether too many OCR samples of `detected_lines` are absent from the blocks at their positions.

    Samples outside every block, or in a figure or a block with math, are not compared.
    """
    sample_texts = []
    sample_boxes = []
    for line in detected_lines:
        text = normalize_alphanumeric(line.ocr_sample) if line.ocr_sample else ""
        if len(text) >= _MIN_SAMPLE_CHARACTER_COUNT:
            sample_texts.append(text)
            sample_boxes.append(line.box)
    located_blocks = [block for block in blocks if block.box]
    block_boxes = [expand_box(block.box, _SAMPLE_SEARCH_MARGIN) for block in blocks if block.box]
    containment = compute_containment_matrix(block_boxes, sample_boxes)
    match_flags = []
    for sample_text, is_in_block in zip(sample_texts, containment.T, strict=True):
        containing_blocks = [block for block, is_inside in zip(located_blocks, is_in_block, strict=True) if is_inside]
        if containing_blocks and all(map(_is_plain_text, containing_blocks)):
            block_text = normalize_alphanumeric("".join(block.text for block in containing_blocks)) or " "
            match_flags.append(fuzz.partial_ratio(sample_text, block_text) >= _MIN_SAMPLE_SIMILARITY_PERCENT)
    return match_flags.count(False) > max(_MAX_UNMATCHED_SAMPLE_COUNT, _MAX_UNMATCHED_SAMPLE_RATIO * len(match_flags))


def _is_plain_text(block: Block) -> bool:
    return block.type not in ("formula", "figure") and "$" not in block.text
