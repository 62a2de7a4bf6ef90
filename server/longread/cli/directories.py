"""The `longread ocr` command, when an input is a directory."""

import asyncio
import json
import logging
from collections.abc import Callable, Sequence
from contextlib import aclosing

from longread.batch.config import DirectoryRunConfig
from longread.batch.discovery import Shard
from longread.batch.runner import DirectoryRunner
from longread.common.errors import UsageError
from longread.common.formats import FormatName
from longread.common.settings import OcrSettings, Settings
from longread.documents.page_range import PageRange
from longread.pipeline.page_grouping import parse_pages_per_pass
from longread.reader.async_reader import AsyncReader
from longread.runtime.services import LoadedModel
from longread_backends.paths import expand_user_path

logger = logging.getLogger(__name__)


def process_directories(
    inputs: Sequence[str],
    output: str | None,
    format: FormatName,
    settings: OcrSettings,
    find_model: Callable[[Settings], LoadedModel],
) -> int:
    """Read each unfinished file under `inputs` into the directory `output`, and return 1 if any failed, else 0."""
    if output is None or output == "-" or "-" in inputs:
        raise UsageError("A directory needs -o with a directory for its results, and cannot be read with stdin.")
    pages = PageRange.from_selection(settings.pages).with_clipping()
    reader_options = settings.to_reader_options() | {"pages": pages}
    config = DirectoryRunConfig(
        [expand_user_path(name).absolute() for name in inputs],
        expand_user_path(output).resolve(),
        format,
        Shard.from_string(settings.shard),
        reader_options,
    )
    with config.lock_shard():
        model = find_model(settings)
        reader = AsyncReader(settings, lambda _: model)
        runner = DirectoryRunner(config, reader, _compute_recipe(model, settings, pages))
        try:
            asyncio.run(_process_and_close(runner, reader))
        except KeyboardInterrupt:
            logger.info(
                "Stopped after %s pages. The same command carries on from there.",
                f"{runner.progress.finished_page_count:,}",
            )
            raise
    summary = runner.report.format_summary()
    if page_count := runner.progress.finished_page_count:
        summary += f" This run read {page_count:,} pages, {runner.progress.pages_per_second:.3g} a second."
    logger.info("%s The report is %s.", summary, expand_user_path(output) / config.report_path.name)
    return int(runner.report.has_failures)


async def _process_and_close(runner: DirectoryRunner, reader: AsyncReader) -> None:
    async with aclosing(reader):
        await runner.process_pending_files()


def _compute_recipe(model: LoadedModel, settings: OcrSettings, pages: PageRange) -> str:
    """Return, as JSON, the settings that affect a result; drafting, the device and the password do not.

    The value is stored in each file's state, and a file whose stored value differs is read again.
    """
    page_intervals = sorted(pages.intervals, key=str)
    pages_per_pass = parse_pages_per_pass(settings.pages_per_pass)
    model_id = model.revision or model.name
    return json.dumps([model_id, model.window, settings.dtype, page_intervals, pages_per_pass, settings.figures])
