"""The steps that some pages need after their first validation: repair, line detection and figure images."""

import logging
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

from longread.common.errors import InputError
from longread.common.result import Page, Usage
from longread.exporters.line_alignment.block_lines import find_raster_blocks
from longread.exporters.markdown import to_markdown
from longread.pipeline.context import PipelineContext
from longread.pipeline.page_recognizer import PageRecognizer
from longread.pipeline.page_repair import repair_page
from longread.pipeline.page_result import build_page_result
from longread.validation.page_validation import PageValidation
from longread_backends.protocol.errors import format_redacted_traceback

logger = logging.getLogger(__name__)


def needs_finalization(context: PipelineContext, validation: PageValidation) -> bool:
    """Return whether the page has issues to repair, figures to embed or raster text lines to detect."""
    has_figures = context.embed_figures and any(block.type == "figure" for block in validation.blocks)
    return bool(validation.issues) or has_figures or _needs_line_extents(validation)


async def finalize_page(
    context: PipelineContext, page_number: int, validation: PageValidation, record_usage: Callable[[Usage], None]
) -> Page:
    """Return the result of a page after repair, line detection and figure embedding, each where needed.

    `record_usage` is called for each model request that the repair finishes.
    """
    recognizer = PageRecognizer(context, page_number, record_usage)
    if validation.issues:
        validation = await _try_repair(context, validation, recognizer)
    if _needs_line_extents(validation):
        with suppress(InputError):  # Without extents, lines are distributed over their blocks' boxes.
            line_extents = (await recognizer.detect_visible_text(validation.page)).line_extents
            detected_text = validation.page.detected_text._replace(line_extents=line_extents)
            rendered_page = replace(validation.page, detected_text=detected_text)
            validation = PageValidation(rendered_page, validation.blocks, validation.decoding_warnings)
    page = await context.services.offload(build_page_result, page_number, validation)
    if not context.embed_figures or not page.blocks:
        return page
    (page,) = await context.services.exporter.embed_figure_images([page], lambda: nullcontext(context.input_document))
    return replace(page, markdown=to_markdown(page.blocks))


def _needs_line_extents(validation: PageValidation) -> bool:
    """Return whether line detection has not run, although a block of raster text has no line positions."""
    blocks_without_lines = [block for block in validation.blocks if not block.lines]
    page = validation.page
    return page.detected_text.lines is None and any(find_raster_blocks(page, blocks_without_lines))


async def _try_repair(
    context: PipelineContext, validation: PageValidation, recognizer: PageRecognizer
) -> PageValidation:
    """Repair the page and count the outcome. If the repair raises, log the error and return `validation` unchanged."""
    services = context.services
    validate_only = context.raw_max_tokens_per_page is not None
    try:
        with services.metrics.time_stage("repair"):
            validation = await repair_page(validation, recognizer, services.offload, validate_only=validate_only)
        issues = await services.offload(lambda: validation.issues)
    except Exception as error:
        logger.error("Repair of page %d failed\n%s", recognizer.page_number, format_redacted_traceback(error))
        issues = validation.issues
    services.metrics.page_repairs.labels("flawed" if issues else "mended").inc()
    return validation
