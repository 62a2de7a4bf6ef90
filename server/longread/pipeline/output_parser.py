"""Parse the streamed output of one request into blocks, split at the model's page break markers."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import BoundingBox, Size
from longread_backends.models.processor import ModelProcessor
from longread_backends.protocol.generation import OUTPUT_PREFIX_TOKEN_COUNT, FinishReason, GenerationChunk
from longread_backends.protocol.markup import find_trailing_header, normalize_coordinates
from longread_backends.sampling.detokenizer import PageDetokenizer

_NO_REPEAT_WARNING = "The rule against repetition overrode the model, so text that repeats on the page may be altered."
_TRUNCATION_WARNINGS = {
    "loop": "The model began to repeat itself and was stopped, so text may be missing.",
    "length": "The model ran out of room for its answer, so text may be missing.",
}
_LOOP_TAIL_BLOCK_COUNT = 2  # Final blocks that get a warning when a repetition loop ends the output.


class OutputSegment(NamedTuple):
    """The output between two page breaks. `PageAssigner` decides which page of a group it belongs to, if any."""

    blocks: Sequence[Block]  # Each has the model's own confidence.
    finish_reason: FinishReason
    no_repeat_altered_boxes: Set[BoundingBox | None]  # Of the blocks whose text the no-repeat n-gram rule changed.

    @property
    def decoding_warnings(self) -> dict[Block, str]:
        """The warning for each block that the no-repeat rule altered, or that has the text of a truncated ending."""
        warnings = {block: _NO_REPEAT_WARNING for block in self.blocks if block.box in self.no_repeat_altered_boxes}
        if self.finish_reason == "stop" or not self.blocks:
            return warnings
        tail_block_count = _LOOP_TAIL_BLOCK_COUNT if self.finish_reason == "loop" else 1
        tail_texts = {block.text for block in self.blocks[-tail_block_count:]}
        truncation_warning = _TRUNCATION_WARNINGS[self.finish_reason]
        return warnings | {block: truncation_warning for block in self.blocks if block.text in tail_texts}


class OutputParser:
    """An incremental parser for the output of one request. With `page_count` 1 it yields exactly one segment."""

    def __init__(self, processor: ModelProcessor, page_count: int, image_size: Size | None = None) -> None:
        """Prepare for a request with `page_count` pages, whose first image has `image_size` in pixels."""
        self._image_size = image_size
        self._processor = processor
        self._multi_page_config = processor.multi_page_config if page_count > 1 else None
        page_break = processor.markup.page_break if self._multi_page_config else None
        self._detokenizer = PageDetokenizer(processor.tokenizer, page_break)
        self.output_token_ids: list[int] = []
        self._has_seen_page_break = False
        self._reset_segment()

    def parse_chunk(self, chunk: GenerationChunk) -> Iterator[OutputSegment]:
        """Consume `chunk` and yield the segments that it completes. The final chunk always completes one."""
        detokenizer = self._detokenizer
        self.output_token_ids += chunk.token_ids
        for index, (token_id, logprob) in enumerate(zip(chunk.token_ids, chunk.logprobs, strict=True)):
            preceding_text = detokenizer.page_text
            detokenizer.decode_token(token_id)
            if index in chunk.forced_indices and self._is_content_token(preceding_text):
                self._forced_offsets.append(len(preceding_text))
            self._token_offsets.append(len(preceding_text))
            self._logprobs.append(logprob)
            page_text = detokenizer.completed_page_text
            if self._multi_page_config and page_text is not None:
                if self._has_seen_page_break or page_text.strip():
                    yield self._build_segment(self._multi_page_config.parse_page_text(page_text), page_text, "stop")
                self._has_seen_page_break = True
                self._reset_segment()
        if finish_info := chunk.finish_info:
            if self._multi_page_config:
                blocks = self._multi_page_config.parse_page_text(detokenizer.page_text)
            else:
                token_ids = self.output_token_ids[: len(self.output_token_ids) - finish_info.repeated_token_count]
                blocks = self._processor.parse_output(token_ids, self._logprobs, self._image_size)
            yield self._build_segment(blocks, detokenizer.page_text, finish_info.reason)

    def _is_content_token(self, preceding_text: str) -> bool:
        """Return whether the token just decoded after `preceding_text` is in a block's body.

        Other forced tokens are harmless: in a header they shift a box slightly, and the first tokens of a segment are
        forced by the bans on an empty output or table.
        """
        markup = self._processor.markup
        is_in_header = (
            markup.find_partial_header(preceding_text)
            or markup.find_partial_header(self._detokenizer.page_text)
            or find_trailing_header(markup, preceding_text)
        )
        return not is_in_header and len(self._token_offsets) >= OUTPUT_PREFIX_TOKEN_COUNT

    def _reset_segment(self) -> None:
        self._token_offsets: list[int] = []  # The character offset of each token in the segment's text.
        self._logprobs: list[float] = []
        self._forced_offsets: list[int] = []

    def _build_segment(self, blocks: Sequence[Block], text: str, finish_reason: FinishReason) -> OutputSegment:
        """Return the segment for `blocks`, which were parsed from `text` and are matched to its headers by box.

        A block without a confidence gets the geometric mean of the token probabilities in its body, or else of those
        in the whole segment.
        """
        markup = self._processor.markup.with_image_size(self._image_size)
        headers = list(markup.find_headers(text, 0))
        boxes = [
            BoundingBox.from_corners([min(edge, 1) for edge in normalize_coordinates(markup, header.coordinates)])
            for header in headers
        ]
        header_offsets = [header.start for header in headers]
        logprobs_by_box: dict[BoundingBox | None, list[float]] = {}
        for box, header, body_end in zip(boxes, headers, [*header_offsets[1:], len(text)], strict=False):
            start_index = bisect_left(self._token_offsets, header.end)
            end_index = bisect_left(self._token_offsets, body_end)
            logprobs_by_box.setdefault(box, self._logprobs[start_index:end_index])
        scored_blocks = []
        for block in blocks:
            logprobs = logprobs_by_box.get(block.box) or self._logprobs or [0]
            scored_blocks.append(replace(block, confidence=block.confidence or math.exp(fmean(logprobs))))
        owner_boxes = [None, *boxes]  # Text before the first header has no box.
        altered_boxes = {owner_boxes[bisect_right(header_offsets, offset)] for offset in self._forced_offsets}
        return OutputSegment(scored_blocks, finish_reason, altered_boxes)
