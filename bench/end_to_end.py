"""Measure PDF bytes over HTTP to validated pages, on a real `longread serve` whose engine replays Unlimited-OCR.

The model is full size, with random weights. It needs a GPU, the front end's dependencies and what `bench.export` wrote.
"""

import argparse
import asyncio
import os
import sys
import time
from collections import Counter
from dataclasses import replace
from itertools import cycle, islice

import aiohttp
import numpy as np

from bench import EXPORT_DIRECTORY, REPOSITORY_ROOT, export
from bench.clients import post_document
from bench.servers import start_longread_server
from longread.cli import serve
from longread.runtime.model_resolution import find_model

PROCESS_ROLES = {
    "bench.end_to_end": "main process",
    "longread.workers.process": "render workers",
    "bench.replay_engine": "engine",
    "longread_backends.model_executor.draft_worker": "draft workers",
}


def find_replayed_model(settings):
    """Return `find_model(settings)`, with its embedded backend set to start `bench.replay_engine` as the engine."""
    model = find_model(settings)
    supervisor = model.backend._engine_supervisor
    supervisor._process_spec = replace(supervisor._process_spec, module_name="bench.replay_engine")
    return model


def measure_cpu_seconds(server):
    """Return the CPU seconds so far of each role in `PROCESS_ROLES`."""
    cpu_seconds = Counter()
    for process in [server.process, *server.process.children(recursive=True)]:
        for module in PROCESS_ROLES.keys() & process.cmdline():
            cpu_seconds[PROCESS_ROLES[module]] += sum(process.cpu_times()[:2])
    return cpu_seconds


async def send_documents(url, documents, client_count):
    """Post `documents` from `client_count` concurrent clients. Return their latencies in seconds and JSON results."""
    pending_documents = iter(documents)
    responses = []

    async def run_client(session):
        for document in pending_documents:
            start_time = time.perf_counter()
            async with post_document(session, "ocr", document) as response:
                response.raise_for_status()
                result = await response.json()
            responses.append((time.perf_counter() - start_time, result))

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        await asyncio.gather(*(run_client(session) for _ in range(client_count)))
    return zip(*responses, strict=True)


def print_measurement(server, documents, client_count):
    """Send `documents`, and print the throughput, latency, page statuses and CPU time of each process role."""
    initial_cpu_seconds = measure_cpu_seconds(server)
    start_time = time.perf_counter()
    latencies_seconds, results = asyncio.run(send_documents(server.url, documents, client_count))
    duration_seconds = time.perf_counter() - start_time
    statuses = Counter(page["status"] for result in results for page in result["pages"])
    page_count = statuses.total()
    p50_seconds, p95_seconds = np.percentile(latencies_seconds, (50, 95))
    pages_per_second = page_count / duration_seconds
    print(f"{client_count} clients: {pages_per_second:.3g} pages/s, p50 {p50_seconds:.2f} s, p95 {p95_seconds:.2f} s")
    extra_requests = {
        name: sum(result["usage"][name] for result in results) for name in ("reread_pages", "repair_requests")
    }
    print(f"  {page_count} pages: {dict(statuses)}, {extra_requests}")
    cpu_seconds = measure_cpu_seconds(server) - initial_cpu_seconds
    print("  CPU ms per page:", ", ".join(f"{role} {1e3 * x / page_count:.0f}" for role, x in cpu_seconds.items()))


def run_benchmark():
    from bench.models.random_unlimited import save_full_size_checkpoint
    from bench.replay import RANDOM_WEIGHTS_DIRECTORY

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 64])
    parser.add_argument("--rounds", type=int, default=3, help="documents for each client, and at least seven in all")
    args = parser.parse_args()
    documents = export.load_exported_data("documents")
    checkpoint = save_full_size_checkpoint(RANDOM_WEIGHTS_DIRECTORY, EXPORT_DIRECTORY / "checkpoint", "cuda")
    search_path = os.pathsep.join(filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]))
    program = "env", f"PYTHONPATH={search_path}", sys.executable, "-m", "bench.end_to_end", "serve"
    with start_longread_server(program=program, model=checkpoint.directory) as server:
        asyncio.run(send_documents(server.url, documents * 3, len(documents) * 3))  # Starts the render workers.
        for client_count in args.clients:
            document_count = max(len(documents), args.rounds * client_count)
            print_measurement(server, list(islice(cycle(documents), document_count)), client_count)


def main():
    """Run the benchmark or, given `serve --port=PORT`, the server that the benchmark starts."""
    if sys.argv[1:2] == ["serve"]:
        serve.run_command({"port": sys.argv[2].removeprefix("--port=")}, find_replayed_model)
    else:
        run_benchmark()


if __name__ == "__main__":
    main()
