"""Atomic file replacement that survives a power failure."""

import os
import shutil
from pathlib import Path
from typing import IO


def write_file_atomically(output_path: Path, stream: IO[bytes], temp_file_tag: str) -> None:
    """Replace `output_path` with the content of `stream`, through a temporary file that is synced and renamed.

    A temporary file that a kill leaves behind is removed by the next write with the same `temp_file_tag`.
    """
    temp_path = output_path.with_name(f".{temp_file_tag}.part")
    try:
        temp_path.unlink(missing_ok=True)
        temp_path.touch(output_path.stat().st_mode & 0o777 if output_path.exists() else 0o666, exist_ok=False)
        with temp_path.open("wb") as file:
            shutil.copyfileobj(stream, file)
            file.flush()
            os.fsync(file.fileno())
        temp_path.replace(output_path)
    finally:
        temp_path.unlink(missing_ok=True)
