"""Measure the peak resident memory of `longread ocr` on a book and on 10 and 100 pages, and the time of `--help`."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pymupdf

from bench import CORPUS_DIRECTORY, REPOSITORY_ROOT

LONGREAD_EXECUTABLE = Path(sys.executable).with_name("longread")
SAMPLE_PDF_PATH = REPOSITORY_ROOT / "examples" / "sample.pdf"
BOOK_PDF_PATH = CORPUS_DIRECTORY.parent / "unlimited-ocr" / "sources" / "NIST.SP.800-207.pdf"


def measure_resident_bytes(process):
    """Return the total RSS of a `psutil.Process` and its descendants. Shared memory counts once per process."""
    total_bytes = 0
    with suppress(psutil.NoSuchProcess):
        for tree_process in [process, *process.children(recursive=True)]:
            total_bytes += tree_process.memory_info().rss
    return total_bytes


def print_peak_memory(path, page_range):
    """Run `longread ocr` on `page_range` of `path`, and print its sampled peak RSS and its wall time."""
    start_time = time.perf_counter()
    peak_bytes = 0
    with psutil.Popen([LONGREAD_EXECUTABLE, "ocr", path, "--pages", page_range], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, measure_resident_bytes(process))
            time.sleep(0.1)
    print(f"{path.name} {page_range}: {peak_bytes / 1e9:.2f} GB, {time.perf_counter() - start_time:.0f} s", flush=True)


def main():
    durations_seconds = []
    for _ in range(11):
        start_time = time.perf_counter()
        subprocess.run([LONGREAD_EXECUTABLE, "--help"], stdout=subprocess.DEVNULL, check=True)
        durations_seconds.append(time.perf_counter() - start_time)
    print(f"--help: {statistics.median(durations_seconds):.2f} s.")
    print_peak_memory(BOOK_PDF_PATH, "31-40")
    with tempfile.TemporaryDirectory() as scratch_directory, pymupdf.open() as document:
        while len(document) < 100:
            document.insert_pdf(pymupdf.open(SAMPLE_PDF_PATH))
        path = Path(scratch_directory) / "samples.pdf"
        document.save(path)
        print_peak_memory(path, "1-10")
        print_peak_memory(path, "1-100")


if __name__ == "__main__":
    main()
