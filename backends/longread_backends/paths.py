"""Handling of the file paths that users supply."""

import os
from pathlib import Path


def expand_user_path(path: str | os.PathLike[str]) -> Path:
    """Expand a leading `~` or `~user` in `path`. Unlike `Path.expanduser`, leave a name like `~draft.pdf` unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_file_mode(path: Path) -> int:
    """Return `st_mode`, or 0 if `path` does not exist. Any other OSError is raised.

    From Python 3.14 on, `Path.exists` and `Path.is_file` hide those, such as a name that is too long.
    """
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0
