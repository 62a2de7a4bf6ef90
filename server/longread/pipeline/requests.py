"""Build the generation request for a page group, or for a crop of one page."""

from collections.abc import Sequence
from dataclasses import replace

from longread.documents.page_data import RenderedPage
from longread_backends.layout.geometry import BoundingBox, to_relative_box
from longread_backends.layout.text_lines import to_plain_text
from longread_backends.models.processor import ModelProcessor
from longread_backends.protocol.generation import GenerationRequest, SamplingParams, TokenBan

_DENSE_PAGE_WORD_COUNT = 1000  # From this many words on a page, token bans always make the model hallucinate.

# The output token limit of a crop.
_CROP_BASE_TOKENS = 150
_BYTES_PER_TOKEN = 2  # Of a text layer word in UTF-8.
_EXTRA_TOKENS_PER_WORD = 2  # Added to a crop's output limit, for separators and markup.
_TOKENS_PER_RASTER_LINE = 16  # Added to a crop's output limit for each detected line, whatever its length.
_TOKENS_PER_LINE_HEIGHT = 2  # For each line height of a raster line's length.
_UNKNOWN_CROP_MAX_TOKENS = 10 * _CROP_BASE_TOKENS  # For a crop in which no text was detected.


def build_page_request(
    processor: ModelProcessor,
    pages: Sequence[RenderedPage],
    *,
    use_draft: bool,
    max_tokens_per_page: int | None = None,
    token_bans: tuple[TokenBan, ...] = (),
) -> GenerationRequest:
    """Return the OCR request for `pages`, with their text layers as drafts if `use_draft`.

    The output may fill the model's context unless `max_tokens_per_page` limits it. `token_bans` apply only if they
    are safe for every page.
    """
    images = tuple(image for page in pages for image in page.images)
    prompt_token_ids = processor.build_ocr_prompt(images)
    no_repeat_ngram = processor.get_no_repeat_ngram_params(len(pages))
    if no_repeat_ngram:
        reference_texts = tuple(to_plain_text(page.text_layer) for page in pages if page.is_text_layer_trusted)
        no_repeat_ngram = replace(no_repeat_ngram, reference_texts=reference_texts)
    max_group_tokens = len(pages) * (max_tokens_per_page or processor.max_model_len)
    sampling_params = SamplingParams(
        max_tokens=min(processor.get_max_output_tokens(prompt_token_ids), max_group_tokens),
        stop_token_ids=processor.stop_token_ids,
        no_repeat_ngram=no_repeat_ngram,
        token_bans=token_bans if all(map(_can_use_token_bans, pages)) else (),
    )
    draft_text_layers = tuple(page.text_layer for page in pages) if use_draft else None
    return GenerationRequest(prompt_token_ids, sampling_params, images, draft_text_layers)


def build_crop_request(
    processor: ModelProcessor, page: RenderedPage, crop_box: BoundingBox, canvas: BoundingBox, *, use_draft: bool
) -> GenerationRequest:
    """Return the OCR request for `crop_box`, with a token limit estimated from the text detected in it.

    `page.images` must show `canvas`, blank outside `crop_box`. Both boxes are in fractions of the upright page.
    """
    text_layer = tuple(
        line._replace(box=to_relative_box(line.box, canvas))
        for line in page.text_layer
        if crop_box.contains_center(line.box)
    )
    words = tuple(word for word in page.detected_text.words if crop_box.contains_center(word.box))
    lines = [line for line in page.detected_text.lines or () if crop_box.contains_center(line.box)]
    word_tokens = sum(len(word.text.encode()) // _BYTES_PER_TOKEN + _EXTRA_TOKENS_PER_WORD for word in words)
    line_tokens = round(sum(_TOKENS_PER_RASTER_LINE + _TOKENS_PER_LINE_HEIGHT * line.aspect_ratio for line in lines))
    max_tokens = _CROP_BASE_TOKENS + word_tokens + line_tokens if words or lines else _UNKNOWN_CROP_MAX_TOKENS
    cropped_page = replace(page, text_layer=text_layer, detected_text=page.detected_text._replace(words=words))
    return build_page_request(
        processor,
        [cropped_page],
        use_draft=use_draft,
        max_tokens_per_page=max_tokens,
        token_bans=processor.get_token_bans(allow_leading_figure=False),
    )


def _can_use_token_bans(page: RenderedPage) -> bool:
    """Return whether `page` has a text layer and is not dense. Only a text layer exposes hallucinations from bans."""
    return 0 < len(page.detected_text.words) < _DENSE_PAGE_WORD_COUNT
