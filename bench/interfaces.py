"""Time the same pages through every interface and into every output format, at each given page count.

The model and the backend are chosen by the LONGREAD_* variables. With `--instant`, the zero-latency backend of
`bench.front_end` is used, which leaves only each interface's overhead.
"""

import argparse
import asyncio
import itertools
import subprocess
import sys
import tempfile
import time
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path

import aiohttp
import pymupdf

from bench import CORPUS_DIRECTORY
from bench.clients import post_document
from bench.front_end import ZeroLatencyBackend, save_valid_page_subsets
from bench.pages import EXTRA_BORN_DIGITAL_PAGES, list_pages
from bench.recordings import load_released_processor
from bench.servers import SERVE_COMMAND, start_longread_server
from longread.cli import ocr
from longread.common.formats import OUTPUT_FORMATS
from longread.common.settings import Settings
from longread.reader.async_reader import AsyncReader
from longread.runtime.model_resolution import find_model

MAX_CHAT_PAGES = 20  # A chat sends all of its pages in one generation request.


@contextmanager
def print_elapsed_time(label, file):
    """Print `label`, the page count of the PDF `file`, and the wall time of the context."""
    start_time = time.perf_counter()
    yield
    print(f"{label:16} {pymupdf.open(file).page_count:4} pages {time.perf_counter() - start_time:8.2f} s", flush=True)


def save_merged_pdf(pages, page_count, scratch_directory):
    """Save `page_count` pages, cycling through the (file, page number) `pages`, as a PDF in its own directory.

    Return the PDF's path.
    """
    document = pymupdf.open()
    for file, page_number in itertools.islice(itertools.cycle(pages), page_count):
        document.insert_pdf(pymupdf.open(file), from_page=page_number - 1, to_page=page_number - 1, links=False)
    path = scratch_directory / str(page_count) / "pages.pdf"
    path.parent.mkdir()
    document.save(path, garbage=4)
    return path


def benchmark_cli(file, model_factory):
    """Time `longread ocr` on `file` and on its directory. With a real model, each run is a new process."""
    runs = ("CLI", file, f"{file.parent}.md"), ("Directory", file.parent, f"{file.parent}-out")
    for label, input_path, output_path in runs:
        with print_elapsed_time(label, file):
            if model_factory is find_model:
                command = [sys.executable, "-m", "longread", "ocr", input_path, "-o", output_path]
                subprocess.run(command, check=True, capture_output=True)
            else:
                ocr.run_command({"inputs": [str(input_path)], "output": output_path}, model_factory)


async def benchmark_python_api(files, model_factory):
    """Time reading each of `files` with an `AsyncReader`, and exporting the result to each format."""
    async with aclosing(AsyncReader(Settings(), model_factory)) as reader:
        for file in files:
            await reader.load_model()
            with print_elapsed_time("Python", file):
                async with reader.open_pipeline(file) as pipeline:
                    document = await pipeline.collect_document()
            open_input_document = partial(reader.open_input_document, file, None)
            for format in OUTPUT_FORMATS:
                with print_elapsed_time(f"  as {format}", file):
                    exported_file = await reader.exporter.export(document, format, open_input_document)
                    exported_file.close()


async def benchmark_http_routes(files, server):
    """Time each of `files` through the OCR, Mistral, chat and job routes of `server`."""
    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout(), raise_for_status=True) as session:
        for file, route in itertools.product(files, ("ocr", "mistral", "chat")):
            if route == "chat" and pymupdf.open(file).page_count > MAX_CHAT_PAGES:
                continue
            with print_elapsed_time(route, file):
                async with post_document(session, route, file.read_bytes()) as response:
                    await response.read()
    for file in files:
        with print_elapsed_time("job", file):
            job_id = server.http_client.post("/jobs", files={"file": file.read_bytes()}).raise_for_status().json()["id"]
            server.http_client.get(f"/jobs/{job_id}/events").raise_for_status()
            server.http_client.get(f"/jobs/{job_id}/result").raise_for_status()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page_counts", type=int, nargs="+", help="the page count of each document to time")
    parser.add_argument("--instant", action="store_true", help="use the zero-latency backend")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        scratch_directory = Path(directory_name)
        model_factory = find_model
        program = SERVE_COMMAND
        pages = [(CORPUS_DIRECTORY / name, page_number) for name, page_number in list_pages(EXTRA_BORN_DIGITAL_PAGES)]
        if args.instant:
            model = ZeroLatencyBackend(load_released_processor()).model

            def get_zero_latency_model(settings):
                return model

            model_factory = get_zero_latency_model
            program = sys.executable, "-m", "bench.front_end"
            valid_files = [*save_valid_page_subsets(model.processor, scratch_directory)]
            pages = [(file, page.number + 1) for file in valid_files for page in pymupdf.open(file)]
        files = [save_merged_pdf(pages, page_count, scratch_directory) for page_count in args.page_counts]
        asyncio.run(benchmark_python_api(files, model_factory))
        for file in files:
            benchmark_cli(file, model_factory)
        with start_longread_server(program=program) as server:
            asyncio.run(benchmark_http_routes(files, server))


if __name__ == "__main__":
    main()
