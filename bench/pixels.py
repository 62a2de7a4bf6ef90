"""Compare Unlimited-OCR's base-mode images with those of upstream's pipeline: PSNR and CPU time per page.

With `--corpus`, the first three pages of each unlocked PDF in the corpus are measured, and the lowest PSNRs are shown.
"""

import argparse
import asyncio
import statistics
import time
from contextlib import aclosing

import psutil
import pymupdf

from bench import CORPUS_DIRECTORY
from bench.models.upstream_pixels import compute_psnr, render_upstream_base_image
from bench.pages import BORN_DIGITAL_PAGES, list_pages
from longread.documents.input_document import InputDocument
from longread.workers.messages import RenderRawPage
from longread.workers.pool import RenderPool
from longread_backends.models.unlimited_ocr.image_processor import UnlimitedOcrImageProcessor

REPEAT_COUNT = 5
MAX_PAGE_SIDE_POINTS = 3000  # Upstream's raster of a larger page can take gigabytes.


def list_corpus_pages():
    """Yield (path, page number) for the first three pages of each readable, unlocked corpus PDF, except huge pages."""
    for path in sorted(CORPUS_DIRECTORY.rglob("*.pdf")):
        try:
            document = pymupdf.open(path)
        except pymupdf.FileDataError:
            continue
        if not document.needs_pass:
            yield from (
                (path, page.number + 1) for page in document.pages(0, 3) if max(page.rect) < MAX_PAGE_SIDE_POINTS
            )


def get_worker_cpu_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


async def measure_page(pool, path, page_number, repeat_count):
    """Return the PSNR in dB, and the mean CPU milliseconds of a render worker and of upstream's pipeline.

    The worker's time includes extracting the text layer.
    """
    request = RenderRawPage(InputDocument(path, None), page_number, UnlimitedOcrImageProcessor(use_tiles=False))
    (actual,) = (await pool.execute_request(request)).images
    initial_cpu_seconds = get_worker_cpu_seconds()
    for _ in range(repeat_count):
        await pool.execute_request(request)
    worker_seconds = (get_worker_cpu_seconds() - initial_cpu_seconds) / repeat_count
    initial_cpu_seconds = time.process_time()
    for _ in range(repeat_count):
        expected = render_upstream_base_image(path, page_number)
    upstream_seconds = (time.process_time() - initial_cpu_seconds) / repeat_count
    return compute_psnr(actual, expected), 1e3 * worker_seconds, 1e3 * upstream_seconds


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", action="store_true")
    is_corpus = parser.parse_args().corpus
    benchmark_pages = [(CORPUS_DIRECTORY / name, page_number) for name, page_number in list_pages(BORN_DIGITAL_PAGES)]
    rows = []
    async with aclosing(RenderPool(1, 60)) as pool:
        for path, page_number in list_corpus_pages() if is_corpus else benchmark_pages:
            measurement = await measure_page(pool, path, page_number, 1 if is_corpus else REPEAT_COUNT)
            rows.append((*measurement, path.name, page_number))
    print("| Page | PSNR, dB | Longread, ms | Upstream, ms |\n|---|---|---|---|")
    for psnr, worker_ms, upstream_ms, name, page_number in sorted(rows)[: len(benchmark_pages)]:
        print(f"| {name}, {page_number} | {psnr:.1f} | {worker_ms:.0f} | {upstream_ms:.0f} |")
    psnr, worker_ms, upstream_ms = (statistics.median(row[column] for row in rows) for column in range(3))
    print(f"| Median of {len(rows)} | {psnr:.1f} | {worker_ms:.0f} | {upstream_ms:.0f} |")


if __name__ == "__main__":
    asyncio.run(main())
