"""Measure the front end alone, with a zero-latency backend: pages per CPU second, and the overhead of HTTP.

The model has Unlimited-OCR's processor. Its output is built once from each page's text layer, in the model's markup,
and streamed in chunks of eight tokens. It has only paragraphs, so pages with tables or figures fail validation and are
excluded: this is the cost of a page that needs no repair.
"""

import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import aclosing
from pathlib import Path

import psutil
import pymupdf

from bench import CORPUS_DIRECTORY, UNLIMITED_OCR_DIRECTORY
from bench.recordings import NIST_FILENAME, load_released_processor
from bench.servers import start_longread_server
from bench.synthetic_output import build_output_from_text_layers
from longread.cli import serve
from longread.common.settings import Settings
from longread.documents.input_document import InputDocument
from longread.pipeline.page_matching import PageMatcher
from longread.reader.async_reader import AsyncReader
from longread.runtime.services import LoadedModel
from longread.validation.page_validation import PageValidation
from longread.workers.messages import SummarizePage
from longread.workers.process import RenderWorker
from longread_backends.protocol.backend import BackendStats
from longread_backends.protocol.generation import FinishInfo, GenerationChunk

TOKENS_PER_CHUNK = 8
# Timed rounds, each after one warm-up round.
HTTP_ROUND_COUNT = 9
THROUGHPUT_ROUND_COUNT = 3
_MAX_RUNNING_REQUESTS = 64
_TOKEN_LOGPROB = -0.01


class ZeroLatencyBackend:
    """A backend that responds with cached output built from a request's text layers. `model` is its `LoadedModel`."""

    def __init__(self, processor):
        self.model = LoadedModel("instant", processor, self, processor.window)
        self._processor = processor
        self._chunk_cache = {}

    async def start(self):
        return _MAX_RUNNING_REQUESTS

    async def generate(self, request):
        cache_key = tuple(text_layer[:3] + text_layer[-3:] for text_layer in request.draft_text_layers)
        if cache_key not in self._chunk_cache:
            self._chunk_cache[cache_key] = self._build_chunks(request.draft_text_layers)
        for chunk in self._chunk_cache[cache_key]:
            yield chunk

    def _build_chunks(self, text_layers):
        output = build_output_from_text_layers(text_layers)
        encoding = self._processor.tokenizer.encode(output, add_special_tokens=False)
        token_ids = (*encoding.ids, *self._processor.stop_token_ids)
        starts = range(0, len(token_ids), TOKENS_PER_CHUNK)
        *full_chunk_ids, last_chunk_ids = (token_ids[start : start + TOKENS_PER_CHUNK] for start in starts)
        chunks = [GenerationChunk(chunk_ids, (_TOKEN_LOGPROB,) * TOKENS_PER_CHUNK) for chunk_ids in full_chunk_ids]
        finish_info = FinishInfo("stop", len(full_chunk_ids), 0)
        return [*chunks, GenerationChunk(last_chunk_ids, (_TOKEN_LOGPROB,) * len(last_chunk_ids), finish_info)]

    def is_healthy(self):
        return True

    def get_stats(self):
        return BackendStats()

    async def aclose(self):
        pass


def get_cpu_seconds():
    """Return the user and system CPU time so far of this process and its live direct children."""
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


async def read_document(reader, file, **options):
    async with reader.open_pipeline(file, **options) as pipeline:
        return await pipeline.collect_document()


def save_valid_page_subsets(processor, output_directory):
    """For each born-digital PDF, save the pages whose synthetic output passes validation, and yield the new path.

    A document with fewer than two such pages is skipped.
    """
    worker = RenderWorker()
    config = processor.multi_page_config
    corpus_paths = sorted((CORPUS_DIRECTORY / "digital").iterdir())
    for path in [*corpus_paths, UNLIMITED_OCR_DIRECTORY / "sources" / NIST_FILENAME]:
        document = pymupdf.open(path)
        input_document = InputDocument(path, None)
        valid_page_indices = []
        for page_index in range(document.page_count):
            if page := worker.handle_request(SummarizePage(input_document, page_index + 1, config.image_processor))[1]:
                blocks = config.parse_page_text(build_output_from_text_layers([page.text_layer]))
                if PageMatcher(page).is_complete_match(blocks) and not PageValidation(page, blocks, {}).issues:
                    valid_page_indices.append(page_index)
        if len(valid_page_indices) > 1:
            document.select(valid_page_indices)
            document.save(output_directory / path.name, garbage=1)
            yield output_directory / path.name


async def measure_document_cpu_seconds(reader, file, **options):
    """Read `file` repeatedly, print its throughput, and return its page count and median CPU seconds."""
    cpu_seconds = []
    for _ in range(THROUGHPUT_ROUND_COUNT + 1):
        initial_cpu_seconds = get_cpu_seconds()
        document = await read_document(reader, file, **options)
        cpu_seconds.append(get_cpu_seconds() - initial_cpu_seconds)
    page_count = len(document.pages)
    median_cpu_seconds = statistics.median(cpu_seconds[1:])
    print(f"{page_count} pages of {file.name}, {document.usage.reread_pages} reread: ", end="")
    print(f"{page_count / median_cpu_seconds:.1f} pages per CPU second", flush=True)
    return page_count, median_cpu_seconds


async def benchmark_throughput(reader, files):
    """Print the pages per CPU second of each file and of all together, and return `files` sorted by page count."""
    measurements = {file: await measure_document_cpu_seconds(reader, file) for file in files}
    page_count, cpu_seconds = map(sum, zip(*measurements.values(), strict=True))
    print(f"All {page_count} pages: {page_count / cpu_seconds:.1f} pages per CPU second.")
    print("With one page per request, in gundam mode:")
    await measure_document_cpu_seconds(reader, min(measurements, key=measurements.get), pages_per_pass=1)
    return sorted(measurements, key=measurements.get)


async def benchmark_http_overhead(reader, files):
    """Print each file's median wall time through `reader` and through POST /ocr of a zero-latency server."""
    with start_longread_server(program=(sys.executable, "-m", "bench.front_end")) as server:
        for file in files:
            file_bytes = file.read_bytes()
            python_durations = []
            http_durations = []
            for _ in range(HTTP_ROUND_COUNT + 1):
                python_start_time = time.perf_counter()
                page_count = len((await read_document(reader, file)).pages)
                http_start_time = time.perf_counter()
                python_durations.append(http_start_time - python_start_time)
                server.http_client.post("/ocr", files={"file": file_bytes}).raise_for_status()
                http_durations.append(time.perf_counter() - http_start_time)
            python_seconds = statistics.median(python_durations[1:])
            http_seconds = statistics.median(http_durations[1:])
            print(
                f"{file.name}, {page_count} pages: Python {python_seconds:.3f} s, HTTP {http_seconds:.3f} s, "
                f"{http_seconds / python_seconds - 1:+.1%}"
            )


async def run_benchmarks():
    model = ZeroLatencyBackend(load_released_processor()).model
    async with aclosing(AsyncReader(Settings(), lambda _: model)) as reader:
        with tempfile.TemporaryDirectory() as scratch_directory:
            files = [*save_valid_page_subsets(model.processor, Path(scratch_directory))]
            files = await benchmark_throughput(reader, files)
            await benchmark_http_overhead(reader, [files[0], files[len(files) // 2], files[-1]])


def main():
    """Run the benchmarks or, given `--port=PORT` by `start_longread_server`, serve the zero-latency model."""
    if server_args := sys.argv[1:]:
        port = server_args[0].removeprefix("--port=")
        serve.run_command({"port": port}, lambda _: ZeroLatencyBackend(load_released_processor()).model)
    else:
        asyncio.run(run_benchmarks())


if __name__ == "__main__":
    main()
