"""Private temporary directories. Those of a killed process are removed by the next process to start."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from longread.common.locks import acquire_file_lock, try_acquire_file_lock

_DEFAULT_PREFIX = "longread-scratch-"


@contextmanager
def create_temp_directory(parent_directory: Path | None = None, prefix: str = _DEFAULT_PREFIX) -> Iterator[Path]:
    """Yield a new directory, by default under the system's temporary directory, and remove it on exit.

    Its file `lock` is locked before it gets that name, so another process never sees the directory as stale.
    """
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent_directory, ignore_cleanup_errors=True) as name:
        directory = Path(name)
        with acquire_file_lock(directory / "new"):
            (directory / "new").rename(directory / "lock")
            yield directory


def remove_stale_temp_directories(parent_directory: Path | None = None, prefix: str = _DEFAULT_PREFIX) -> list[str]:
    """Remove the directories whose process has died, and return their names."""
    with suppress(OSError):  # there is no temporary directory, which reading a path does not need
        return [
            directory.name
            for directory in Path(parent_directory or tempfile.gettempdir()).glob(f"{prefix}*")
            if _remove_if_unlocked(directory)
        ]
    return []


def _remove_if_unlocked(directory: Path) -> bool:
    """Remove `directory` and return True if it has a `lock` file that no process holds."""
    with suppress(OSError):  # it belongs to another user, or was just removed
        if (directory / "lock").is_file() and (lock := try_acquire_file_lock(directory / "lock")):
            with lock:
                shutil.rmtree(directory, ignore_errors=True)
            return True
    return False
