"""Measure the throughput and latency of `longread serve` with 1 to 64 closed-loop clients that send one page each.

The server's model and backend are chosen by the LONGREAD_* variables, unless `--tiny` is given.
"""

import argparse
import asyncio
import itertools
import tempfile
import time
from pathlib import Path

import aiohttp
import numpy as np
import pymupdf

from bench import REPOSITORY_ROOT
from bench.clients import ROUTES, post_document
from bench.models import random_granite
from bench.servers import SINGLE_THREAD_SERVE_COMMAND, start_longread_server


def split_pdf_pages(file):
    """Yield the bytes of a one-page PDF for each page of `file`."""
    for page_index in range(pymupdf.open(file).page_count):
        document = pymupdf.open(file)
        document.select([page_index])
        yield document.tobytes(garbage=1)


async def measure_load(url, route, single_page_pdfs, client_count, request_count):
    """Post `request_count` PDFs from `client_count` clients. Return pages per second, and p50, p95 and p99 seconds."""
    pending_pdfs = itertools.islice(itertools.cycle(single_page_pdfs), request_count)
    latencies_seconds = []

    async def run_client(session):
        for pdf_bytes in pending_pdfs:
            start_time = time.perf_counter()
            async with post_document(session, route, pdf_bytes) as response:
                response.raise_for_status()
                await response.read()
            latencies_seconds.append(time.perf_counter() - start_time)

    async with aiohttp.ClientSession(url, timeout=aiohttp.ClientTimeout()) as session:
        start_time = time.perf_counter()
        await asyncio.gather(*(run_client(session) for _ in range(client_count)))
        return request_count / (time.perf_counter() - start_time), *np.percentile(latencies_seconds, (50, 95, 99))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="use a tiny random model, to measure the server's overhead")
    parser.add_argument("--file", type=Path, default=REPOSITORY_ROOT / "examples" / "sample.pdf")
    parser.add_argument("--route", choices=ROUTES, default="ocr")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument(
        "--requests", type=int, default=128, help="requests for each client count; at least one per client"
    )
    args = parser.parse_args()
    page_pdfs = [*split_pdf_pages(args.file)]
    with tempfile.TemporaryDirectory() as checkpoint_directory:
        server_options = {}
        if args.tiny:
            model_path = random_granite.save_tiny_checkpoint(
                Path(checkpoint_directory), random_granite.SHORT_MAX_MODEL_LEN
            )
            server_options = {"model": model_path, "program": SINGLE_THREAD_SERVE_COMMAND}
        with start_longread_server(**server_options) as server:
            asyncio.run(measure_load(server.url, args.route, page_pdfs, 2, 2))
            print("| Clients | Pages per second | p50 | p95 | p99 |\n|---|---|---|---|---|")
            for client_count in args.clients:
                pages_per_second, *latencies_seconds = asyncio.run(
                    measure_load(server.url, args.route, page_pdfs, client_count, max(client_count, args.requests))
                )
                print(
                    f"| {client_count} | {pages_per_second:.3g} |",
                    *(f"{latency:.3g} s |" for latency in latencies_seconds),
                    flush=True,
                )


if __name__ == "__main__":
    main()
