"""Soak test: send 10,000 pages to a server with a tiny random model, with disconnects, invalid files and worker kills.

Each response must equal the one that the same server gave for the same document before any fault was injected.
"""

import asyncio
import random
import statistics
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import psutil
import pymupdf

from bench.clients import ROUTES, parse_response_text, post_document
from bench.footprint import measure_resident_bytes
from bench.models import random_granite
from bench.servers import SINGLE_THREAD_SERVE_COMMAND, list_render_workers, parse_metrics, start_longread_server

DOCUMENT_COUNT = 24
CLIENT_COUNT = 12
WARM_UP_PAGE_COUNT = 1000
MEAN_KILL_INTERVAL_SECONDS = 8
INVALID_FILE_PROBABILITY = 0.05
FAULT_PROBABILITY = 0.25  # Of an invalid file or a client timeout.
MEAN_CLIENT_TIMEOUT_SECONDS = 0.5
HEALTH_PROBE_INTERVAL_SECONDS = 0.05
RESOURCE_METRIC_NAMES = (
    "queued_pages num_requests_running num_requests_waiting kv_cache_usage_perc kv_prefix_tokens kv_window_tokens"
)


def build_random_pdf(document_index, rng):
    """Return the bytes and the page count of a PDF of 1 to 8 pages, each showing `document_index` and its number."""
    document = pymupdf.open()
    for page_number in range(1, rng.randint(1, 8) + 1):
        color = [rng.uniform(0, 0.6) for _ in range(3)]
        page = document.new_page(width=160, height=30)  # Small enough to be legible at the tiny model's 64 pixels.
        text = f"{document_index} and {page_number}"
        page.insert_text((rng.randint(5, 30), 23), text, fontsize=24, fontname="hebo", color=color)
    return document.tobytes(), document.page_count


def count_open_uploads(process):
    """Count the temporary files that `process` has open. It reads /proc, because psutil omits deleted files."""
    descriptor_links = Path(f"/proc/{process.pid}/fd").iterdir()
    return sum(link.resolve().name.startswith("longread-") for link in descriptor_links)


class SoakRunner:
    """Sends load and injects faults into a `ServerSubprocess`, and tallies the outcomes in `counts`."""

    def __init__(self, server):
        self.counts = Counter()
        self._server = server
        self._rng = random.Random(0)
        self._documents = [build_random_pdf(index, self._rng) for index in range(DOCUMENT_COUNT)]
        self._expected_outputs = {}

    async def measure_idle_resources(self):
        """Read every document without faults, and return the server's resource usage once it is idle again.

        The first call records the expected outputs, and later calls assert that the outputs are the same.
        """
        async with aiohttp.ClientSession(self._server.url) as session:
            for route in ("ocr", "mistral", "chat"):
                outputs = await asyncio.gather(
                    *(self._fetch_output(session, route, pdf_bytes) for pdf_bytes, _ in self._documents)
                )
                assert outputs == self._expected_outputs.setdefault(route, outputs)
                assert len(set(map(str, outputs))) == DOCUMENT_COUNT
        await asyncio.sleep(1)
        metrics = parse_metrics(self._server.http_client.get("/metrics").text)
        process = self._server.process
        return {name: metrics[name] for name in RESOURCE_METRIC_NAMES.split()} | {
            "temporary_files": len([*self._server.scratch_directory.glob("longread*")]),
            "processes": len(process.children(recursive=True)),
            "descriptors": process.num_fds() - len(process.net_connections("inet")),
            "open_uploads": sum(map(count_open_uploads, [process, *process.children()])),
            "total_rss_bytes": measure_resident_bytes(process),
            "front_end_rss_bytes": process.memory_info().rss,
        }

    async def run_with_faults(self, total_page_count):
        """Run the clients and kill render workers until `counts["pages"]` reaches `total_page_count`."""
        kill_task = asyncio.create_task(self._kill_render_workers())
        async with aiohttp.ClientSession(self._server.url) as session:
            await asyncio.gather(*(self._run_client(session, total_page_count) for _ in range(CLIENT_COUNT)))
        kill_task.cancel()

    async def _fetch_output(self, session, route, pdf_bytes):
        """Post `pdf_bytes` to `route`, and return the response's text, or its status code if it is an error."""
        async with post_document(session, route, pdf_bytes) as response:
            return parse_response_text(route, await response.text()) if response.ok else response.status

    async def _run_client(self, session, total_page_count):
        """Send random documents to random routes, some as invalid files and some with a random client timeout."""
        rng = self._rng
        while self.counts["pages"] < total_page_count:
            route = rng.choice(ROUTES)
            document_index = rng.randrange(DOCUMENT_COUNT)
            fault_sample = rng.random()
            pdf_bytes, page_count = self._documents[document_index]
            if fault_sample < INVALID_FILE_PROBABILITY:
                invalid_bytes = rng.choice([b"", rng.randbytes(5000), pdf_bytes[:20]])
                is_rejected = await self._fetch_output(session, route, invalid_bytes) == 422
                self.counts["invalid_files" if is_rejected else "mismatches"] += 1
                continue
            has_timeout = fault_sample < FAULT_PROBABILITY
            try:
                async with asyncio.timeout(rng.expovariate(1 / MEAN_CLIENT_TIMEOUT_SECONDS) if has_timeout else None):
                    output = await self._fetch_output(session, route, pdf_bytes)
            except TimeoutError:
                self.counts["disconnects"] += 1
            else:
                expected_output = self._expected_outputs[route.partition("-")[0]][document_index]
                self.counts.update(pages=page_count, mismatches=output != expected_output)

    async def _kill_render_workers(self):
        """Kill a random render worker at random intervals, until cancelled."""
        while True:
            await asyncio.sleep(MEAN_KILL_INTERVAL_SECONDS * (0.5 + self._rng.random()))
            with suppress(psutil.NoSuchProcess, IndexError):
                self._rng.choice(list_render_workers(self._server)).kill()
                self.counts["kills"] += 1


@contextmanager
def measure_health_latencies(server):
    """Poll /health from a thread until the context exits, and yield the growing list of its latencies in seconds."""
    latencies_seconds = []
    stop_event = threading.Event()

    def poll_health():
        while not stop_event.wait(HEALTH_PROBE_INTERVAL_SECONDS):
            start_time = time.perf_counter()
            server.http_client.get("/health").raise_for_status()
            latencies_seconds.append(time.perf_counter() - start_time)

    thread = threading.Thread(target=poll_health)
    thread.start()
    try:
        yield latencies_seconds
    finally:
        stop_event.set()
        thread.join()


def run_soak_test(total_page_count):
    """Return the outcome counts, the idle resource usage after the warm-up and at the end, and /health's latencies."""
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        model_path = random_granite.save_tiny_checkpoint(Path(checkpoint_directory), random_granite.SHORT_MAX_MODEL_LEN)
        with start_longread_server(program=SINGLE_THREAD_SERVE_COMMAND, model=model_path) as server:
            runner = SoakRunner(server)
            resource_snapshots = []
            asyncio.run(runner.measure_idle_resources())
            with measure_health_latencies(server) as latencies_seconds:
                for page_count in (WARM_UP_PAGE_COUNT, total_page_count):
                    asyncio.run(runner.run_with_faults(page_count))
                    resource_snapshots.append(asyncio.run(runner.measure_idle_resources()))
            runner.counts["tracebacks"] = server.read_log().count("Traceback") + server.read_log().count("ERROR")
    return runner.counts, *resource_snapshots, latencies_seconds


def main():
    start_time = time.perf_counter()
    counts, initial_resources, final_resources, latencies_seconds = run_soak_test(10_000)
    print(f"{dict(counts)} in {time.perf_counter() - start_time:.0f} s")
    print(f"After {WARM_UP_PAGE_COUNT:,} pages: {initial_resources}")
    print(f"At the end: {final_resources}")
    memory_growth = final_resources["total_rss_bytes"] / initial_resources["total_rss_bytes"] - 1
    print(f"Resident memory grew by {memory_growth:.1%}.")
    p50_ms, p99_ms = (1e3 * statistics.quantiles(latencies_seconds, n=100)[index] for index in (49, 98))
    print(f"/health: p50 {p50_ms:.0f} ms, p99 {p99_ms:.0f} ms, max {1e3 * max(latencies_seconds):.0f} ms.")


if __name__ == "__main__":
    main()
