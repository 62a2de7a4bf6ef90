"""The `longread ocr` command."""

import asyncio
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from longread.cli import model_download
from longread.cli.directories import process_directories
from longread.cli.logging_config import configure_cli_logging
from longread.cli.output_paths import resolve_output_paths, write_output
from longread.common.errors import InputError, UsageError
from longread.common.formats import OUTPUT_FORMATS, FormatName
from longread.common.result import Document
from longread.common.settings import OcrSettings, Settings
from longread.documents.page_range import PageRange
from longread.pipeline.page_grouping import parse_pages_per_pass
from longread.reader.async_reader import AsyncReader
from longread.runtime.services import LoadedModel
from longread_backends.paths import expand_user_path

logger = logging.getLogger(__name__)

_MAX_OPEN_FILES = 32  # enough one-page files to fill the engine


def run_command(
    cli_args: dict[str, Any], find_model: Callable[[Settings], LoadedModel] = model_download.find_model
) -> int:
    """Read the input files or directories, write their results, and return the exit status."""
    inputs = cli_args.pop("inputs")
    output = cli_args.pop("output")
    settings = OcrSettings.from_options(cli_args)
    # Parsed here only to report a usage error before the model is downloaded.
    PageRange.from_selection(settings.pages)
    parse_pages_per_pass(settings.pages_per_pass)
    configure_cli_logging()
    with logging_redirect_tqdm():
        if any(map(_is_directory, inputs)):
            return process_directories(inputs, output, settings.format or "markdown", settings, find_model)
        if settings.shard:
            raise UsageError("--shard selects a part of a directory, and no input is a directory.")
        format = _select_format(settings.format, output, len(inputs))
        output_paths = resolve_output_paths(inputs, output, OUTPUT_FORMATS[format].suffix)
        stdin = sys.stdin.buffer.read() if "-" in inputs else b""
        runner = _FileListRunner(AsyncReader(settings, find_model), settings, format, stdin)
        return asyncio.run(runner.process_files(inputs, output_paths))


def _is_directory(input_name: str) -> bool:
    # Unlike Path.is_dir, os.path.isdir never raises.
    return input_name not in ("", "-") and os.path.isdir(expand_user_path(input_name))  # noqa: PTH112


def _select_format(requested_format: FormatName | None, output: str | None, input_count: int) -> FormatName:
    """Return `requested_format`, else the format of `output`'s suffix, else Markdown.

    Raises UsageError if that format cannot be written to `output`.
    """
    formats_by_suffix: dict[str, FormatName] = {format.suffix: name for name, format in OUTPUT_FORMATS.items()}
    formats_by_suffix[".htm"] = "html"
    implied_format = formats_by_suffix.get(Path(output or "").suffix.lower())
    format = requested_format or implied_format or "markdown"
    if implied_format == "pdf" and format != "pdf":
        raise UsageError(f"The output {output} is named like a PDF, but the format is {format}.")
    is_stdout = output in (None, "-")
    if is_stdout and format in ("pdf", "html") and input_count > 1:
        raise UsageError(f"Several results in the format {format} cannot be joined; give -o with a directory.")
    if is_stdout and format == "pdf" and sys.stdout.isatty():
        raise UsageError("A PDF cannot be shown in a terminal; give -o with a file.")
    return format


class _FileListRunner:
    """Reads the files named on the command line concurrently, and writes their results in the order given."""

    def __init__(self, reader: AsyncReader, settings: OcrSettings, format: FormatName, stdin: bytes) -> None:
        self._reader = reader
        self._settings = settings
        self._stdin = stdin
        self._format: FormatName = format
        self._open_file_semaphore = asyncio.Semaphore(_MAX_OPEN_FILES)
        self._progress_bar: tqdm[NoReturn] | None = None

    async def process_files(self, inputs: Sequence[str], output_paths: Sequence[Path | None]) -> int:
        """Write each input's result to its output path, close the reader, and return 1 if any failed, else 0."""
        has_failed = False
        tasks = {index: asyncio.create_task(self._read_file(name)) for index, name in enumerate(inputs)}
        try:
            for index, (input_name, output_path) in enumerate(zip(inputs, output_paths, strict=True)):
                has_failed |= not await self._write_result(input_name, tasks.pop(index), output_path)
                self._open_file_semaphore.release()
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)
            await self._reader.aclose()
            if self._progress_bar is not None:
                self._progress_bar.close()
        return int(has_failed)

    async def _read_file(self, input_name: str) -> tuple[Document, IO[bytes]]:
        """Return one input's document and its export. The semaphore is released once that export is written."""
        await self._open_file_semaphore.acquire()
        file = self._stdin if input_name == "-" else input_name
        async with self._reader.open_pipeline(file, **self._settings.to_reader_options()) as pipeline:
            if self._progress_bar is None:  # created late, so that it does not overlap the download's progress bar
                self._progress_bar = tqdm(total=0, unit="page", disable=None, leave=False, smoothing=0)
            progress_bar = self._progress_bar
            progress_bar.total = (progress_bar.total or 0) + pipeline.page_count
            progress_bar.refresh()
            document = await pipeline.collect_document(lambda _: progress_bar.update())
            return document, await pipeline.export(document, self._format)

    async def _write_result(
        self, input_name: str, read_task: asyncio.Task[tuple[Document, IO[bytes]]], output_path: Path | None
    ) -> bool:
        """Write the result of `read_task` and log its pages' reasons. Return False if the file or a page failed."""
        try:
            document, exported_file = await read_task
        except InputError as error:
            logger.error("%s: %s", input_name, error)
            return False
        with exported_file, tqdm.external_write_mode():
            write_output(exported_file, output_path)
        for page in document.pages:
            if page.reason:
                logger.warning("%s: page %d (%s): %s", input_name, page.number, page.status, page.reason)
        return all(page.status != "failed" for page in document.pages)
