"""Reference-counted copies on disk of the job files in the database, for render workers to open by path."""

import asyncio
import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from longread.jobs.database import StorageError, StorageFullError
from longread.jobs.store import JobStore, create_job_not_found_error

_EVICTION_DELAY_SECONDS = 20  # The viewer requests the pages of one file in succession.


@dataclass
class _JobFileCacheEntry:
    """A cached file. `path` is complete once `copy_task` has succeeded."""

    path: Path
    copy_task: asyncio.Task[None]
    ref_count: int = 0
    eviction_timer: asyncio.TimerHandle | None = None


class JobFileCache:
    """Copies job files from `job_store` into `cache_directory`. Concurrent users of a file share one copy."""

    def __init__(self, job_store: JobStore, cache_directory: Path) -> None:
        self._job_store = job_store
        self._cache_directory = cache_directory
        self._entries: dict[tuple[str, str], _JobFileCacheEntry] = {}  # by job id and file key

    @asynccontextmanager
    async def acquire_file(self, job_id: str, file_key: str, *, delay_eviction: bool) -> AsyncIterator[Path]:
        """Yield the path of a copy of the file `file_key` of the job `job_id`.

        The copy is deleted when its last user exits, or `_EVICTION_DELAY_SECONDS` later if that user set
        `delay_eviction`. Raise `NotFoundError` if there is no such file, and `StorageError` if copying fails.
        """
        cache_key = job_id, file_key
        entry = self._entries.get(cache_key)
        if entry is None:
            path = self._cache_directory / uuid4().hex
            copy_task = asyncio.create_task(self._copy_from_store(job_id, file_key, path))
            entry = self._entries[cache_key] = _JobFileCacheEntry(path, copy_task)
        entry.ref_count += 1
        if entry.eviction_timer:
            entry.eviction_timer.cancel()
        is_copied = False
        try:
            await asyncio.shield(entry.copy_task)
            is_copied = True
            yield entry.path
        finally:
            entry.ref_count -= 1
            if not entry.ref_count and delay_eviction and is_copied:
                loop = asyncio.get_running_loop()
                entry.eviction_timer = loop.call_later(_EVICTION_DELAY_SECONDS, self._evict_entry, cache_key)
            elif not entry.ref_count:
                self._evict_entry(cache_key)

    def _evict_entry(self, cache_key: tuple[str, str]) -> None:
        """Remove the entry of `cache_key`, cancel its copy task, and delete its file."""
        entry = self._entries.pop(cache_key)
        entry.copy_task.cancel()
        entry.path.unlink(missing_ok=True)

    async def _copy_from_store(self, job_id: str, file_key: str, output_path: Path) -> None:
        """Write the file `file_key` of the job `job_id` to `output_path`, or raise `NotFoundError` if it is absent."""
        try:
            with output_path.open("wb") as file:
                if not await self._job_store.copy_file(job_id, file_key, file):
                    raise create_job_not_found_error()
        except OSError as error:
            raise _to_storage_error(error) from error


def _to_storage_error(error: OSError) -> StorageError:
    """Return `StorageFullError` if `error` reports a full disk or quota, and a general `StorageError` otherwise."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StorageFullError()
    return StorageError(f"The data directory cannot be written: {(error.strerror or '').lower()}.")
