"""The inputs and options of a directory run, and the paths of its state."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longread.batch.discovery import Shard
from longread.common.errors import LongreadError, UsageError
from longread.common.formats import FormatName
from longread.common.locks import try_acquire_file_lock


@dataclass(frozen=True)
class DirectoryRunConfig:
    input_paths: Sequence[Path]
    output_directory: Path  # resolved
    output_format: FormatName
    shard: Shard
    reader_options: Mapping[str, Any]  # keyword arguments of AsyncReader.open_pipeline

    @property
    def state_directory(self) -> Path:
        return self.output_directory / ".longread"

    @property
    def report_path(self) -> Path:
        return self.output_directory / f"longread-report{self.shard.filename_suffix}.jsonl"

    @contextmanager
    def lock_shard(self) -> Iterator[None]:
        """Create the state directory, and hold this shard's lock in it.

        Raises UsageError if the output directory is unsuitable, and LongreadError if another run holds the lock.
        """
        if self.output_format == "pdf" and any(
            path.resolve().is_relative_to(self.output_directory) for path in self.input_paths
        ):
            raise UsageError("Searchable PDFs need an output directory that does not contain the inputs.")
        try:
            self.state_directory.mkdir(parents=True, exist_ok=True)
            lock = try_acquire_file_lock(self.state_directory / f"lock{self.shard.filename_suffix}")
        except OSError as error:
            raise UsageError(f"The output {self.output_directory} cannot be written: {error.strerror}.") from error
        if lock is None:
            raise LongreadError(f"Another run is writing the same results to {self.output_directory}.")
        with lock:
            yield
