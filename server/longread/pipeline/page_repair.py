"""Run the repair steps of one page, cheapest first. `longread.repair` makes the decisions; this module does the I/O."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from longread.common.errors import LongreadError
from longread.common.offload import ThreadOffloader
from longread.documents.page_data import RenderedPage
from longread.pipeline.page_recognizer import PageRecognizer
from longread.repair.planning import RegionRetry, RepairPlanner, plan_rotation_retry
from longread.repair.selection import apply_region_retry, complete_repair, select_better_validation
from longread.repair.splicing import CropOutput
from longread.validation.page_validation import PageValidation

_REGION_RETRY_ROUND_COUNT = 2  # A later round retries what the earlier one left wrong.


async def repair_page(
    validation: PageValidation, recognizer: PageRecognizer, offload: ThreadOffloader, *, validate_only: bool
) -> PageValidation:
    """Return the validation of the repaired page, which may still have issues.

    The steps are: validate against the visible text only, retry in another orientation, retry regions, and fall back
    to the text layer. A retry is kept only if it validates better. With `validate_only`, only the first step runs.
    """
    if validation.page.is_text_layer_trusted:
        try:
            page = replace(validation.page, detected_text=await recognizer.detect_visible_text(validation.page))
        except LongreadError:
            return validation  # Any word of the text layer may be hidden, so none may be copied.
        validation = await offload(PageValidation, page, validation.blocks, validation.decoding_warnings)
    if validate_only:
        return validation
    quarter_turns = plan_rotation_retry(validation)
    if quarter_turns is not None:
        with suppress(LongreadError):
            rotated_validation = await recognizer.recognize_rotated_page(quarter_turns)
            validation = await offload(select_better_validation, validation, rotated_validation)
    planner = RepairPlanner()
    original_blocks = set(validation.blocks)
    for _ in range(_REGION_RETRY_ROUND_COUNT):
        retries = await offload(planner.plan_region_retries, validation)
        async with asyncio.TaskGroup() as task_group:  # A failure cancels the other requests.
            tasks = [task_group.create_task(_recognize_crops(validation.page, retry, recognizer)) for retry in retries]
        for retry, task in zip(retries, tasks, strict=True):
            validation = await offload(apply_region_retry, validation, retry, task.result())
    return await offload(complete_repair, validation, original_blocks)


async def _recognize_crops(page: RenderedPage, retry: RegionRetry, recognizer: PageRecognizer) -> Sequence[CropOutput]:
    """Recognize the crops of `retry` concurrently. Omit those that raise a `LongreadError`; raise any other error."""
    results = await asyncio.gather(
        *(recognizer.recognize_crop(page, box) for box in retry.crop_boxes), return_exceptions=True
    )
    for result in results:
        if isinstance(result, BaseException) and not isinstance(result, LongreadError):
            raise result
    return [result for result in results if isinstance(result, CropOutput)]
