"""Run all GPU tests and benchmarks. It reads only what `bench.export` wrote, and needs no network.

The comparisons with transformers need its release 5.20 or later, and those with FlashInfer need that package.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle, islice

import torch

from bench import EXPORT_DIRECTORY, REPOSITORY_ROOT, attention, export, gpu_profile, growth
from bench.models import random_unlimited
from bench.replay import DEFAULT_RECORDING_NAME, RANDOM_WEIGHTS_DIRECTORY, ReplayHarness, compare_with_transformers
from bench.teacher_forcing import TeacherForcingRunner, replay_recordings
from longread_backends.model_executor.hardware import choose_operators

GPU_TEST_PATHS = [
    "tests/kernels",
    "tests/backends/embedded/test_engine.py",
    "tests/backends/model_executor/test_warm_up.py",
    "tests/backends/models/test_networks.py",
    "tests/backends/models/unlimited_ocr/test_network.py",
    "tests/backends/models/unlimited_ocr/test_full_size.py",
]
REQUEST_COUNT_BY_CONCURRENCY = {1: 7, 8: 28, 64: 196, 512: 1036}  # Maps the concurrency to the total requests.
WARM_UP_REQUEST_COUNT = 42
PROFILED_REQUEST_COUNT = 259  # 37 copies of the seven recordings, all concurrent.
GROWTH_RESULTS_PATH = REPOSITORY_ROOT / "bench" / "growth.json"


def benchmark_single_document(harness, recording):
    """Print and return the `ReplayStats` of `recording`, and print its expert routing. It disables CUDA graphs."""
    harness([recording])  # Compiles the kernels and captures the CUDA graphs.
    stats = harness([recording])
    print("One document:", stats)
    harness.ops.supports_cuda_graph = False  # A graph replay would not record the router logits.
    harness.expert_router.recorded_scores = []
    small_config = replace(harness.scheduler_config, kv_block_count=1000)
    eager_runner = TeacherForcingRunner(harness.model, harness.ops, small_config)
    replay_recordings(eager_runner, small_config, harness.processor, harness.proposer_registry, [recording])
    print(harness.expert_router)
    harness.expert_router.recorded_scores = None
    return stats


def _repeat_recordings(recordings, request_count):
    return list(islice(cycle(recordings), request_count))


def benchmark_concurrent_requests(harness, recordings):
    """Warm up, and print the `ReplayStats` at each concurrency of `REQUEST_COUNT_BY_CONCURRENCY`."""
    harness(_repeat_recordings(recordings, WARM_UP_REQUEST_COUNT), WARM_UP_REQUEST_COUNT)
    for concurrency, request_count in REQUEST_COUNT_BY_CONCURRENCY.items():
        print(f"Concurrency {concurrency}:", harness(_repeat_recordings(recordings, request_count), concurrency))


def run_benchmarks(checkpoint):
    """Run the kernel and engine benchmarks, write growth.json, and return the default recording and its stats."""
    attention_backends = ["triton", "flashinfer"] if find_spec("flashinfer") else ["triton"]
    attention.print_bandwidth_report([choose_operators("cuda", "auto", name) for name in attention_backends])
    recordings = export.load_exported_data("recordings")
    harness = ReplayHarness(checkpoint, "cuda")
    longread_stats = benchmark_single_document(harness, recordings[DEFAULT_RECORDING_NAME])
    benchmark_concurrent_requests(harness, list(recordings.values()))
    gpu_profile.print_kernel_profile(harness, _repeat_recordings(recordings.values(), PROFILED_REQUEST_COUNT))
    curves = {
        "R-SWA": growth.measure_growth_curve(harness, harness.processor.window),
        "Full attention": growth.measure_growth_curve(harness, None),
    }
    GROWTH_RESULTS_PATH.write_text(json.dumps({"device": torch.cuda.get_device_name(), "curves": curves}) + "\n")
    return recordings[DEFAULT_RECORDING_NAME], longread_stats


def main():
    print(torch.cuda.get_device_name(), "with torch", torch.__version__, flush=True)
    checkpoint = random_unlimited.save_full_size_checkpoint(
        RANDOM_WEIGHTS_DIRECTORY, EXPORT_DIRECTORY / "checkpoint", "cuda"
    )
    # The tests spend most of their time compiling kernels, so they run in parallel where xdist is installed.
    xdist_args = ["-n", "8", "-p", "no:benchmark"] if find_spec("xdist") else []
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-rP",
        "--show-capture=stdout",
        "-m",
        "",
        "-k",
        "cuda",
        *xdist_args,
    ]
    pytest_process = subprocess.run(
        [*command, *GPU_TEST_PATHS], cwd=REPOSITORY_ROOT, env=os.environ | {"OMP_NUM_THREADS": "2"}
    )
    with torch.inference_mode():
        recording, longread_stats = run_benchmarks(checkpoint)
    torch.cuda.empty_cache()
    if find_spec("transformers.models.unlimited_ocr"):
        compare_with_transformers(checkpoint, torch.device("cuda"), recording, longread_stats)
    return pytest_process.returncode


if __name__ == "__main__":
    sys.exit(main())
