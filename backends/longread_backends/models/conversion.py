"""Convert a pickled checkpoint to a cached model directory, in a subprocess so that this one never imports torch."""

import hashlib
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from longread_backends.protocol.errors import ModelError

_CONVERTER_MODULE = "longread_backends.models.dan.convert"
_CACHE_FORMAT_VERSION = 1


def get_or_convert_checkpoint(pickle_path: Path) -> Path:
    """Return the cached model directory for the DAN checkpoint at `pickle_path`, converting it on first use.

    The cache key is the file's SHA-256. Raise `ModelError` if the file is unreadable or has another format.
    """
    if pickle_path.name == "model.pt" and pickle_path.with_name("parameters.yml").exists():
        raise ModelError(
            f"The model {pickle_path} is in Teklia's format; Longread loads only DAN's original checkpoints."
        )
    try:
        with pickle_path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        model_directory = user_cache_path("longread") / f"model-{_CACHE_FORMAT_VERSION}-{digest}"
        if not model_directory.is_dir():
            _run_converter(pickle_path, model_directory)
    except OSError as error:
        raise ModelError(f"The model {pickle_path} cannot be opened ({error.strerror}: {error.filename}).") from error
    return model_directory


def _run_converter(pickle_path: Path, output_directory: Path) -> None:
    """Convert `pickle_path` in a temporary directory, then atomically rename the result to `output_directory`."""
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory) / "model"
        staging_directory.mkdir()
        command = [sys.executable, "-Pm", _CONVERTER_MODULE, str(pickle_path), str(staging_directory)]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2] or "the conversion was killed"
            raise ModelError(f"The model {pickle_path} is not one of DAN's checkpoints: {cause}.")
        with suppress(OSError):  # Another process may have created `output_directory` concurrently.
            staging_directory.rename(output_directory)
