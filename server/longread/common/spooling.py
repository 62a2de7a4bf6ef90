"""Copy bytes, streams and pipes to a private temporary file, since workers open their input by path."""

import asyncio
import errno
import os
import re
import shutil
from contextlib import AsyncExitStack
from pathlib import Path
from typing import IO

from longread.common.errors import DiskError, UsageError, create_file_open_error
from longread.common.temp_directories import create_temp_directory
from longread_backends.paths import expand_user_path

type FileInput = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.EROFS)


async def spool_to_disk(file: FileInput, exit_stack: AsyncExitStack) -> Path:
    """Return the path of `file` if it is a regular file, or else of a copy that lasts until `exit_stack` closes.

    The copy is registered before its thread starts, so that cancellation leaves no file behind.
    """
    try:
        if isinstance(file, str | os.PathLike):
            path = expand_user_path(file).resolve()
            if path.is_file() and _is_utf8_path(path):
                return path
        temp_directory = exit_stack.enter_context(create_temp_directory())
        spool_file = exit_stack.enter_context((temp_directory / "file").open("wb"))
        await asyncio.to_thread(_copy_input, file, spool_file)
    except OSError as error:
        if error.errno in _DISK_ERRNOS:
            raise DiskError(error) from error
        raise create_file_open_error(error) from error
    return Path(spool_file.name)


def _is_utf8_path(path: Path) -> bool:
    """Return whether `path` is valid UTF-8. MuPDF can open no other path."""
    return not re.search("[\ud800-\udfff]", str(path))


def _copy_input(file: FileInput, spool_file: IO[bytes]) -> None:
    """Write the content of `file` to `spool_file`, and close that."""
    with spool_file:
        if isinstance(file, str | os.PathLike):
            with expand_user_path(file).open("rb") as pipe:
                shutil.copyfileobj(pipe, spool_file)
        elif isinstance(file, bytes | bytearray | memoryview):
            spool_file.write(file)
        elif hasattr(file, "read") and isinstance(file.read(0), bytes):
            shutil.copyfileobj(file, spool_file)
        else:
            raise UsageError("The file must be a path, bytes, or a stream opened in binary mode.")
