"""File locks, which the kernel releases however their process ends."""

import fcntl
from pathlib import Path
from typing import IO


def try_acquire_file_lock(path: Path) -> IO[bytes] | None:
    """Return an open file that holds an exclusive lock on `path` until it is closed, or None if `path` is locked."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def acquire_file_lock(path: Path) -> IO[bytes]:
    """Block until `path` is locked exclusively, and return the open file that holds the lock."""
    file = path.open("ab")
    fcntl.flock(file, fcntl.LOCK_EX)
    return file
