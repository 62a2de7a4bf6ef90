"""Write to `exported/` what `bench.gpu` needs on a machine with no network, PyMuPDF or recordings."""

import gzip
import pickle
import shutil

from bench import EXPORT_DIRECTORY, UNLIMITED_OCR_DIRECTORY, recordings
from bench.models import random_unlimited


def load_exported_data(name):
    """Unpickle the data that `main` exported as `name`: "parity", "recordings" or "documents"."""
    return pickle.loads(gzip.decompress((EXPORT_DIRECTORY / f"{name}.pickle.gz").read_bytes()))


def _save_exported_data(name, data):
    (EXPORT_DIRECTORY / f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(data), 6))


def main():
    from tests.support import parity

    (EXPORT_DIRECTORY / "tiny").mkdir(parents=True, exist_ok=True)
    shutil.copytree(
        UNLIMITED_OCR_DIRECTORY / "checkpoint",
        EXPORT_DIRECTORY / "checkpoint",
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    _save_exported_data(
        "parity", parity.build_parity_cases(random_unlimited.save_tiny_checkpoint(EXPORT_DIRECTORY / "tiny"))
    )
    processor = recordings.load_released_processor()
    _save_exported_data(
        "recordings", {name: recordings.load_recording(processor, name) for name in recordings.RECORDING_SOURCES}
    )
    _save_exported_data("documents", [recordings.extract_source_pages(name) for name in recordings.RECORDING_SOURCES])


if __name__ == "__main__":
    main()
