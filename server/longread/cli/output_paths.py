"""Choose and check each input's output path before any page is read, and write the results."""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import IO
from uuid import uuid4

from longread.common.atomic_write import write_file_atomically
from longread.common.errors import LongreadError, UsageError
from longread_backends.paths import expand_user_path, get_file_mode


def resolve_output_paths(inputs: Sequence[str], output: str | None, suffix: str) -> list[Path | None]:
    """Return the output path of each input, or None for stdout, and create the output directory.

    In a directory, `a.pdf` gives `a.md`, or `a.pdf.md` if `a.png` is an input too. Raises UsageError if two outputs
    collide, or if one is an input or cannot be written.
    """
    if output is None or output == "-":
        return [None] * len(inputs)
    try:
        input_paths = [expand_user_path("stdin" if name == "-" else name) for name in inputs]
        output_paths = _name_output_files(input_paths, output, suffix)
        _check_collisions(input_paths, output_paths)
        output_paths[0].parent.mkdir(parents=True, exist_ok=True)
        if not all(os.access(path if get_file_mode(path) else path.parent, os.W_OK) for path in output_paths):
            raise UsageError(f"The output {output} cannot be written: Permission denied.")
        return list(output_paths)
    except OSError as error:
        raise UsageError(f"The output {output} cannot be written: {error.strerror}.") from error


def _name_output_files(input_paths: Sequence[Path], output: str, suffix: str) -> list[Path]:
    """Return `output` itself for one input, or a file in the directory `output` for each of `input_paths`."""
    output_path = expand_user_path(output)
    if not (output_path.is_dir() or output.endswith(("/", os.sep))):
        if len(input_paths) == 1:
            return [output_path]
        if output_path.suffix.lower() == suffix:
            raise UsageError(f"Several inputs need a directory for their results, and {output} is named like a file.")
    stem_counts = Counter(path.stem.casefold() for path in input_paths)
    stems = (path.stem if stem_counts[path.stem.casefold()] == 1 else path.name for path in input_paths)
    return [output_path / (stem + suffix) for stem in stems]


def _check_collisions(input_paths: Sequence[Path], output_paths: Sequence[Path]) -> None:
    """Raise UsageError if two output names are equal ignoring case, or if an output would overwrite an input."""
    for name, count in Counter(path.name.casefold() for path in output_paths).items():
        if count > 1:
            raise UsageError(f"Two inputs would both be written to {name}; read them in separate calls.")
    resolved_input_paths = {path.resolve() for path in input_paths}
    for output_path in output_paths:
        if output_path.resolve() in resolved_input_paths:
            raise UsageError(f"The output {output_path} is also an input.")


def write_output(exported_file: IO[bytes], output_path: Path | None) -> None:
    """Copy `exported_file` to `output_path`, or to stdout if that is None. A regular file is replaced atomically."""
    try:
        if output_path is None:
            shutil.copyfileobj(exported_file, sys.stdout.buffer)
            sys.stdout.buffer.flush()
        elif output_path.exists() and not output_path.is_file():  # a pipe or a device
            with output_path.open("wb") as file:
                shutil.copyfileobj(exported_file, file)
        else:
            write_file_atomically(output_path.resolve(), exported_file, uuid4().hex)
    except OSError as error:
        raise LongreadError(
            f"The result cannot be written to {output_path or 'the output'}: {error.strerror}."
        ) from error
