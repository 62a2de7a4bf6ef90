"""Time Longread against llama.cpp, transformers and stock SGLang on the same pages, from file bytes to Markdown."""

import argparse
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from bench import CORPUS_DIRECTORY, peers
from bench.pages import (
    BORN_DIGITAL_PAGES,
    EXTRA_BORN_DIGITAL_PAGES,
    EXTRA_SCAN_PAGES,
    SCAN_PAGES,
    SINGLE_SCAN_PAGE,
    list_pages,
)
from longread.runtime.model_resolution import get_default_model_name
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint

LONGREAD_ENGINE = "Longread"
UNREPAIRED_ENGINE = "unrepaired"
LLAMA_CPP_ENGINE = "llama.cpp"
TRANSFORMERS_ENGINE = "transformers"
_MIN_OUTPUT_LENGTH_RATIO = 0.8  # Of the longest Markdown that passed its checks. Shorter output has dropped content.
_DEFAULT_PAGE_TOKEN_COUNT = 2000  # Assumed for a page that Longread has not read yet.


def time_engines(engines, batches):
    """Start each of `engines`, a dict of `bench.peers` context manager factories, and read each batch of pages.

    Return {engine name: seconds of each batch} and {page: {engine name: `EnginePageOutput`}}.
    """
    seconds_by_engine = {name: [] for name in engines}
    outputs = {page: {} for batch in batches for page in batch}
    for name, start_engine in engines.items():
        with start_engine() as read_pages:
            for batch in batches:
                start_time = time.perf_counter()
                for page, output in zip(batch, read_pages(batch), strict=True):
                    outputs[page][name] = output
                seconds_by_engine[name].append(time.perf_counter() - start_time)
    return seconds_by_engine, outputs


def find_failures(outputs):
    """Return {engine name: reason} for those of one page's `outputs` that failed a check or dropped content."""
    max_length = max((len(output.markdown) for output in outputs.values() if not output.failure_reason), default=0)
    min_length = _MIN_OUTPUT_LENGTH_RATIO * max_length
    too_short = {name: "Dropped content." for name, output in outputs.items() if len(output.markdown) < min_length}
    return too_short | {name: output.failure_reason for name, output in outputs.items() if output.failure_reason}


def print_page_results(outputs, seconds_by_engine=None):
    """Print, for each page and engine, its seconds if known, its edit distance from Longread, and any failure."""
    for page_index, ((filename, page_number), page_outputs) in enumerate(outputs.items()):
        failures = find_failures(page_outputs)
        cells = [f"{'failed' if failures else 'clean'} {Path(filename).name} {page_number}"]
        for name, output in page_outputs.items():
            distance = Levenshtein.normalized_distance(page_outputs[LONGREAD_ENGINE].markdown, output.markdown)
            timing = f" {seconds_by_engine[name][page_index]:.1f} s" if seconds_by_engine else ""
            cells.append(f"{name}{timing} {distance:.1%}")
        print(" | ".join(cells), *(f"\n    {name}: {reason}" for name, reason in failures.items()), flush=True)


def print_timings(label, seconds_by_engine, aggregate=sum):
    """Print `aggregate` of each engine's seconds, and its ratio to Longread's."""
    totals = {name: aggregate(durations) for name, durations in seconds_by_engine.items()}
    cells = (f"{name} {total:.1f} s ({total / totals[LONGREAD_ENGINE]:.2f}x)" for name, total in totals.items())
    print(label, *cells, sep=" | ", flush=True)


def benchmark_born_digital(engines, page_numbers_by_document, transformers_page_stride):
    """Time the pages sequentially, and then concurrently the clean ones, on which no engine failed.

    transformers, if it is in `engines`, reads only every `transformers_page_stride`-th clean page.
    """
    print("Born-digital pages.")
    pages = list_pages(page_numbers_by_document)
    server_engines = select_server_engines(engines)
    checked_engines = {name: engine for name, engine in server_engines.items() if name != UNREPAIRED_ENGINE}
    timings, outputs = time_engines(checked_engines, [[page] for page in pages])
    print_page_results(outputs, timings)
    print_timings(f"All {len(pages)} pages, sequential", timings)
    clean_pages = [page for page in pages if not find_failures(outputs[page])]
    clean_timings = select_page_timings(timings, pages, clean_pages)
    print_timings(f"{len(clean_pages)} clean pages, sequential", clean_timings)
    print_timings("Median clean page", clean_timings, statistics.median)
    print_timings("Clean pages, concurrent", time_engines(server_engines, [clean_pages])[0])
    if TRANSFORMERS_ENGINE in engines:
        sampled_pages = clean_pages[::transformers_page_stride]
        transformers_timings, transformers_outputs = time_engines(
            {TRANSFORMERS_ENGINE: engines[TRANSFORMERS_ENGINE]}, [[page] for page in sampled_pages]
        )
        sampled_timings = select_page_timings(timings, pages, sampled_pages) | transformers_timings
        sampled_outputs = {page: outputs[page] | transformers_outputs[page] for page in sampled_pages}
        print_page_results(sampled_outputs, sampled_timings)
        print_timings(f"{len(sampled_pages)} of the clean pages, sequential", sampled_timings)


def select_page_timings(seconds_by_engine, pages, selected_pages):
    """Restrict `seconds_by_engine`, whose lists are parallel to `pages`, to `selected_pages`."""
    indices = [pages.index(page) for page in selected_pages]
    return {name: [durations[index] for index in indices] for name, durations in seconds_by_engine.items()}


def benchmark_scans(engines):
    """Time each list of scanned pages as one concurrent batch."""
    for page_numbers_by_document in (SINGLE_SCAN_PAGE, SCAN_PAGES, EXTRA_SCAN_PAGES):
        print(f"Scans: {len(page_numbers_by_document)}.")
        timings, outputs = time_engines(select_server_engines(engines), [list_pages(page_numbers_by_document)])
        print_page_results(outputs)
        print_timings("Concurrent", timings)


def benchmark_cold_start(engines):
    """Time one page with `longread ocr`, and with each llama.cpp server including its startup and shutdown."""
    print("One page from a cold start.")
    for page_numbers_by_document in (BORN_DIGITAL_PAGES, EXTRA_BORN_DIGITAL_PAGES):
        filename, page_number = list_pages(page_numbers_by_document)[0]
        command = [sys.executable, "-m", "longread", "ocr", CORPUS_DIRECTORY / filename, f"--pages={page_number}"]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        timings = {LONGREAD_ENGINE: [time.perf_counter() - start_time]}
        for name in (name for name in engines if name.startswith(LLAMA_CPP_ENGINE)):
            start_time = time.perf_counter()
            time_engines({name: engines[name]}, [[(filename, page_number)]])
            timings[name] = [time.perf_counter() - start_time]
        print_timings(f"{filename} {page_number}", timings)


def benchmark_sglang(engines):
    """Time, as one concurrent batch, the born-digital pages on which a first run of Longread does not fail."""
    print("Born-digital pages, concurrent, with Longread on SGLang.")
    _, trial_outputs = time_engines({LONGREAD_ENGINE: engines[LONGREAD_ENGINE]}, [list_pages(BORN_DIGITAL_PAGES)])
    clean_pages = [page for page, page_outputs in trial_outputs.items() if not find_failures(page_outputs)]
    timings, outputs = time_engines(engines, [clean_pages])
    print_page_results(outputs)
    print_timings(f"{len(outputs)} clean pages", timings)


def select_server_engines(engines):
    """Return `engines` without transformers, which cannot read pages concurrently."""
    return {name: engine for name, engine in engines.items() if name != TRANSFORMERS_ENGINE}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", choices=["digital", "more-digital", "scans", "cold", "sglang"])
    parser.add_argument("--llama", action="append", default=[], help="a llama-server command; repeat for each setting")
    parser.add_argument("--stock", action="append", default=[], help="stock SGLang's options; repeat for each setting")
    parser.add_argument("--transformers", type=int, metavar="N", help="run transformers on every Nth clean page")
    args = parser.parse_args()
    checkpoint = resolve_checkpoint(get_default_model_name("cpu"))
    token_counts = defaultdict(lambda: _DEFAULT_PAGE_TOKEN_COUNT)
    front_end = peers.BaselineFrontEnd(load_processor(checkpoint), token_counts)
    engines = {
        LONGREAD_ENGINE: partial(peers.start_longread, token_counts),
        UNREPAIRED_ENGINE: partial(peers.start_longread_without_repair, token_counts),
    }
    for config_number, command in enumerate(args.llama, 1):
        engines[f"{LLAMA_CPP_ENGINE} {config_number}"] = partial(peers.start_llama_cpp, front_end, command)
    if args.transformers:
        engines[TRANSFORMERS_ENGINE] = partial(peers.start_transformers, front_end, checkpoint.name)
    sglang_engines = {LONGREAD_ENGINE: partial(peers.start_longread_on_sglang, token_counts)}
    for config_number, server_args in enumerate(args.stock, 1):
        sglang_engines[f"stock {config_number}"] = partial(peers.start_stock_sglang, front_end, server_args)
    benchmarks = {
        "digital": partial(benchmark_born_digital, engines, BORN_DIGITAL_PAGES, args.transformers),
        "more-digital": partial(benchmark_born_digital, engines, EXTRA_BORN_DIGITAL_PAGES, args.transformers),
        "scans": partial(benchmark_scans, engines),
        "cold": partial(benchmark_cold_start, engines),
        "sglang": partial(benchmark_sglang, sglang_engines),
    }
    for name in args.sets:
        benchmarks[name]()


if __name__ == "__main__":
    main()
