"""Time directory runs: resuming a finished one, and reading one-page files against one file with the same pages.

The second comparison uses a zero-latency backend, so that inference does not hide the overhead per file.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pymupdf

from bench import REPOSITORY_ROOT
from bench.front_end import ZeroLatencyBackend
from bench.recordings import load_released_processor
from longread.cli import ocr


def time_ocr_command(input_directory, output_directory):
    """Run `longread ocr` in a subprocess, and return its wall time in seconds and the last line of its stderr."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "longread", "ocr", input_directory, "-o", output_directory]
    process = subprocess.run(command, check=True, capture_output=True, text=True)
    return time.perf_counter() - start_time, process.stderr.splitlines()[-1]


def benchmark_resume(scratch_directory, file_count):
    """Print the time of a run over `file_count` blank PDFs with the default model, and of two resumed runs.

    Blank pages need no inference.
    """
    blank_document = pymupdf.open()
    blank_document.new_page(width=99, height=99)
    for index in range(file_count):
        path = scratch_directory / f"blank/{index // 100}/{index}.pdf"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(blank_document.tobytes())
    for label in ("The first run", "Resuming", "Resuming"):
        duration_seconds, summary = time_ocr_command(scratch_directory / "blank", scratch_directory / "done")
        print(f"{label} took {duration_seconds:.1f} s. {summary}", flush=True)


def _save_input_directories(scratch_directory, page_count):
    """Write the same `page_count` pages as one PDF in long/ and as one-page PDFs in short/."""
    sample_document = pymupdf.open(REPOSITORY_ROOT / "examples/sample.pdf")
    long_document = pymupdf.open()
    for name in ("short", "long"):
        (scratch_directory / name).mkdir()
    for index in range(page_count):
        short_document = pymupdf.open()
        for document in (long_document, short_document):
            document.insert_pdf(sample_document, from_page=index % 2, to_page=index % 2)
        short_document.save(scratch_directory / f"short/{index}.pdf")
    long_document.save(scratch_directory / "long/all.pdf", garbage=4)


def benchmark_single_page_files(scratch_directory, page_count, round_count):
    """Print the median times, over `round_count` rounds, to read `page_count` pages as one file and as many."""
    _save_input_directories(scratch_directory, page_count)
    model = ZeroLatencyBackend(load_released_processor()).model
    durations_by_input = {"long": [], "short": []}
    for round_index in range(round_count):
        for name, durations_seconds in durations_by_input.items():
            input_directory = scratch_directory / name
            cli_args = {"inputs": [str(input_directory)], "output": f"{input_directory}-{round_index}"}
            start_time = time.perf_counter()
            ocr.run_command(cli_args | {"pages_per_pass": "1"}, lambda _: model)
            durations_seconds.append(time.perf_counter() - start_time)
    long_seconds, short_seconds = map(statistics.median, durations_by_input.values())
    overhead = short_seconds / long_seconds - 1
    print(f"{page_count} pages: one file {long_seconds:.1f} s, one-page files {short_seconds:.1f} s, {overhead:+.1%}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--pages", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        benchmark_resume(Path(scratch_directory), args.files)
        benchmark_single_page_files(Path(scratch_directory), args.pages, args.rounds)


if __name__ == "__main__":
    main()
