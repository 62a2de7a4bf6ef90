"""One run over a directory tree. Its state is one file per input in the output directory, so shards can share it."""

import asyncio
import errno
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import IO

from longread.batch.config import DirectoryRunConfig
from longread.batch.discovery import DirectoryWalker, DiscoveredFile, SkippedPath
from longread.batch.file_state import FileOutcome, FileState
from longread.batch.progress import DirectoryRunProgress
from longread.batch.report import DirectoryRunReport
from longread.common.atomic_write import write_file_atomically
from longread.common.errors import InputError, LongreadError
from longread.common.formats import OUTPUT_FORMATS
from longread.exporters.document_assembly import assemble_document
from longread.reader.async_reader import AsyncReader
from longread.scheduling.document_limiter import DocumentLimiter
from longread_backends.paths import get_file_mode
from longread_backends.protocol.errors import format_redacted_traceback

logger = logging.getLogger(__name__)

_FATAL_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)  # every later file would fail too


class DirectoryRunner:
    def __init__(self, config: DirectoryRunConfig, reader: AsyncReader, recipe: str) -> None:
        """Walk the inputs and find the unfinished files. A file is read again when `recipe` changes."""
        self._config = config
        self._reader = reader
        self._recipe = recipe
        self._input_file_ids: set[tuple[int, int]] = set()
        self.report = DirectoryRunReport()
        walker = DirectoryWalker(config.output_directory, OUTPUT_FORMATS[config.output_format].suffix)
        self._pending_files = list(self._select_pending_files(walker.discover_files(config.input_paths)))
        self.progress = DirectoryRunProgress(len(self._pending_files))

    async def process_pending_files(self) -> None:
        """Read every unfinished file, and write the report. Raises LongreadError if the run cannot continue."""
        document_limiter = DocumentLimiter()
        try:
            with closing(self.progress):
                async with asyncio.TaskGroup() as tasks:
                    for file in self._pending_files:
                        release_slot = await document_limiter.acquire_slot()
                        await self._wait_for_backend()
                        tasks.create_task(self._process_file(file, release_slot))
            self.report.write_jsonl(self._config.report_path)
        except* OSError as errors:
            cause = errors.exceptions[0]
            assert isinstance(cause, OSError)
            raise LongreadError(
                f"The results cannot be written to {self._config.output_directory}: {cause.strerror}."
            ) from cause
        except* LongreadError as errors:
            raise errors.exceptions[0] from None

    async def _wait_for_backend(self) -> None:
        """Wait while the backend is down, so that an outage does not fail every remaining file."""
        if self._reader.is_backend_down:
            logger.warning("The backend is down. Waiting for it.")
            await self._reader.wait_until_ready()

    def _select_pending_files(self, entries: Iterable[DiscoveredFile | SkippedPath]) -> Iterator[DiscoveredFile]:
        """Yield this shard's unfinished files, and add its finished and skipped ones to the report."""
        for entry in entries:
            if isinstance(entry, DiscoveredFile):
                self._input_file_ids.add(_get_file_id(entry.input_path))
            if not self._config.shard.contains_path(entry.relative_input_path):
                continue
            if isinstance(entry, SkippedPath):
                self._report_skipped_path(entry)
                continue
            file = self._with_previous_output_path(entry)
            if outcome := self._find_previous_outcome(file):
                self.report.add_finished_file(file, outcome, is_from_previous_run=True)
            else:
                yield file

    def _with_previous_output_path(self, file: DiscoveredFile) -> DiscoveredFile:
        """Return `file` with the output path that an earlier run chose for it, if there is one.

        So an output keeps its name when inputs with similar names are added or removed.
        """
        with suppress(InputError, OSError):
            for output_path in (file.relative_output_path, *file.alternative_output_paths):
                candidate = file._replace(relative_output_path=output_path)
                if self._load_file_state(candidate).matches_input_path:
                    return candidate
        return file

    def _find_previous_outcome(self, file: DiscoveredFile) -> FileOutcome | None:
        """Return the outcome of an earlier run if that is still valid and its output file exists."""
        with suppress(InputError, OSError):  # `_process_file` reports it
            if self._get_output_path(file).exists():
                return self._load_file_state(file).get_cached_outcome()
        return None

    def _get_output_path(self, file: DiscoveredFile) -> Path:
        return self._config.output_directory / file.relative_output_path

    def _load_file_state(self, file: DiscoveredFile) -> FileState:
        state_path = self._config.state_directory / file.state_key[:2] / file.state_key[2:]
        return FileState(state_path, file.input_path, self._recipe)

    async def _process_file(self, file: DiscoveredFile, release_slot: Callable[[], None]) -> None:
        """Read `file` unless its output is up to date, and add it to the report.

        An error that concerns only this file is reported. One that concerns the whole run is raised.
        """
        was_opened = asyncio.Event()
        try:
            state = self._load_file_state(file)
            has_output_file = self._check_output_path(self._get_output_path(file), state)
            outcome = await asyncio.to_thread(state.revalidate_state, has_output_file=has_output_file)
            if outcome and has_output_file:
                self.report.add_finished_file(file, outcome, is_from_previous_run=True)
            else:
                outcome = await self._read_file(file, state, release_slot, on_open=was_opened.set)
                self.report.add_finished_file(file, outcome, is_from_previous_run=False)
        except InputError as error:
            self._report_failure(file, str(error))
        except OSError as error:
            if error.errno in _FATAL_WRITE_ERRNOS:
                raise
            self._report_failure(file, f"Its result cannot be written: {error.strerror}.")
        except LongreadError:
            raise
        except Exception as error:
            logger.error("Reading a file failed\n%s", format_redacted_traceback(error))
            self._report_failure(file, "Longread itself failed on this file; the log has the cause.")
        finally:
            release_slot()
            self.progress.record_file_finished(was_opened=was_opened.is_set())

    def _check_output_path(self, output_path: Path, state: FileState) -> bool:
        """Return whether `output_path` exists. Raises InputError if it has no state file, or is itself an input."""
        exists = bool(get_file_mode(output_path))
        if exists and (not state.state_file_exists or _get_file_id(output_path) in self._input_file_ids):
            raise InputError(
                f"Its result would replace {output_path}, which Longread did not write for this input; move that away."
            )
        return exists

    async def _read_file(
        self, file: DiscoveredFile, state: FileState, release_slot: Callable[[], None], on_open: Callable[[], None]
    ) -> FileOutcome:
        """Read the pages of `file` that `state` lacks, storing each as it finishes, and write the output file.

        `release_slot` is called once the last page group is launched. Raises InputError if every page failed.
        """
        async with self._reader.open_pipeline(
            file.input_path, skip_page_numbers=state.pages_by_number, **self._config.reader_options
        ) as pipeline:
            pipeline.launch_task.add_done_callback(lambda _: release_slot())
            on_open()
            self.progress.record_file_opened(pipeline.page_count)
            async for page in pipeline.iter_pages_as_completed():
                await asyncio.to_thread(state.record_page, page, state.usage.add_sequential_usage(pipeline.usage))
                self.progress.record_page_finished()
            pages = [page for _, page in sorted(state.pages_by_number.items())]
            if all(page.status == "failed" for page in pages):  # so that an earlier output is kept
                raise InputError(f"No page could be read. {pages[0].reason}")
            usage = state.usage.add_sequential_usage(pipeline.usage)
            document = await self._reader.offload(assemble_document, pipeline.model_name, pages, usage)
            outcome = FileOutcome.from_pages(pages)
            with await pipeline.export(document, self._config.output_format) as exported_file:
                await asyncio.to_thread(self._write_output, file, exported_file, state, outcome)
        return outcome

    def _write_output(
        self, file: DiscoveredFile, exported_file: IO[bytes], state: FileState, outcome: FileOutcome
    ) -> None:
        """Write the output file atomically, and only then mark `state` as finished."""
        output_path = self._get_output_path(file)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        write_file_atomically(output_path, exported_file, file.state_key)
        state.record_outcome(outcome)

    def _report_failure(self, file: DiscoveredFile, reason: str) -> None:
        self._report_skipped_path(SkippedPath(file.relative_input_path, reason, is_failure=True))

    def _report_skipped_path(self, skipped_path: SkippedPath) -> None:
        """Add `skipped_path` to the report, and log it if it is a failure."""
        self.report.add_skipped_path(skipped_path)
        if skipped_path.is_failure:
            path = skipped_path.relative_input_path
            logger.error("%s: %s", path if path.isprintable() else ascii(path), skipped_path.reason)


def _get_file_id(path: str | Path) -> tuple[int, int]:
    """Return the device and inode of `path`, or (0, 0) if it cannot be accessed."""
    try:
        file_stat = os.stat(path)  # noqa: PTH116 - several times faster
    except OSError:
        return 0, 0
    return file_stat.st_dev, file_stat.st_ino
