"""Replay a recorded output through full-size Unlimited-OCR with random weights, and compare with transformers.

The computation and the draft acceptance are real. Expert routing is uniformly random, which is the most costly case.
"""

import argparse
import copy
import tempfile
from pathlib import Path
from statistics import fmean

import torch

from bench import UNLIMITED_OCR_DIRECTORY, recordings
from bench.models import random_unlimited
from bench.teacher_forcing import TeacherForcingRunner, replay_recordings
from longread_backends.embedded.memory_sizing import build_scheduler_config
from longread_backends.model_executor.hardware import choose_operators
from longread_backends.model_executor.loading import create_proposer_registry, load_multimodal_model
from longread_backends.models import load_processor
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS

DEFAULT_RECORDING_NAME = "paper_p01-03_multi"
RANDOM_WEIGHTS_DIRECTORY = Path(tempfile.gettempdir()) / "longread-random-weights"
_MAX_DECODE_STEP_ROWS = 1 + MAX_DRAFT_TOKENS  # For one request. A larger batch is a prefill chunk.
_EXPERTS_PER_TOKEN = 6


class RandomExpertRouter:
    """Provides `ops`, operators that route tokens to random experts. A router with random weights favors a few.

    While `recorded_scores` is a list, the router logits [rows, experts] of each MoE call are appended to it, and
    `str()` summarizes those of decode steps.
    """

    def __init__(self, ops):
        self.ops = copy.copy(ops)
        self.recorded_scores = None
        self.ops.create_experts = lambda *args: _RandomlyRoutedExperts(self, ops.create_experts(*args))

    def __str__(self):
        decode_scores = [scores for scores in self.recorded_scores if len(scores) <= _MAX_DECODE_STEP_ROWS]
        mean_expert_count = fmean(len(scores.topk(_EXPERTS_PER_TOKEN).indices.unique()) for scores in decode_scores)
        return (
            f"A decode step has {fmean(map(len, decode_scores)):.1f} rows, "
            f"and reads {mean_expert_count:.1f} of a layer's 64 routed experts."
        )


class _RandomlyRoutedExperts:
    """An `Experts` that replaces the router logits with Gaussian noise before it delegates to `experts`."""

    def __init__(self, expert_router, experts):
        self._expert_router = expert_router
        self._experts = experts

    def add_to_residual(self, residual, x, router_logits):
        # The all-zero rows that pad a CUDA graph's batch stay zero, so they all select the same experts.
        router_logits = torch.randn_like(router_logits) * (router_logits != 0)
        if self._expert_router.recorded_scores is not None:
            self._expert_router.recorded_scores.append(router_logits)
        self._experts.add_to_residual(residual, x, router_logits)


class ReplayHarness:
    """The model of `checkpoint` on `device`, with random expert routing and a teacher-forcing runner."""

    def __init__(self, checkpoint, device):
        self.expert_router = RandomExpertRouter(choose_operators(device, "auto"))
        self.ops = self.expert_router.ops
        self.processor = load_processor(checkpoint)
        self.proposer_registry = create_proposer_registry(checkpoint, self.processor, self.ops)
        self.model = load_multimodal_model(checkpoint, self.ops)
        self.scheduler_config = build_scheduler_config(self.processor, self.model, self.ops, self.processor.window)
        self.runner = TeacherForcingRunner(self.model, self.ops, self.scheduler_config)

    def __call__(self, batch_recordings, concurrency=1):
        """Replay `batch_recordings`, at most `concurrency` at a time, and return their `ReplayStats`."""
        return replay_recordings(
            self.runner, self.scheduler_config, self.processor, self.proposer_registry, batch_recordings, concurrency
        )


def compare_with_transformers(checkpoint, device, recording, longread_stats):
    """Replay `recording` in transformers' fastest configuration, and print the speedup of `longread_stats` over it."""
    from bench.replay_peer import TransformersBaseline

    baseline = TransformersBaseline(checkpoint, device)
    fastest_config, estimated_seconds = baseline.select_fastest_config(recording)
    measured_seconds = baseline.measure_replay_seconds(recording)
    # The full run may trigger a recompilation, so the baseline is credited with the lower of the two times.
    speedup = min(estimated_seconds, measured_seconds) / longread_stats.duration_seconds
    print(
        f"transformers {fastest_config}: {measured_seconds:.2f} s, estimated at {estimated_seconds:.2f}. "
        f"Longread is {speedup:.2f}x as fast."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default=DEFAULT_RECORDING_NAME, choices=recordings.RECORDING_SOURCES)
    checkpoint = random_unlimited.save_full_size_checkpoint(
        RANDOM_WEIGHTS_DIRECTORY, UNLIMITED_OCR_DIRECTORY / "checkpoint"
    )
    harness = ReplayHarness(checkpoint, "cpu")
    recording = recordings.load_recording(harness.processor, parser.parse_args().name)
    harness([recordings.truncate_recording(recording)])
    harness.expert_router.recorded_scores = []
    longread_stats = harness([recording])
    print("Longread:", longread_stats)
    print(harness.expert_router, flush=True)
    del harness
    compare_with_transformers(checkpoint, torch.device("cpu"), recording, longread_stats)


if __name__ == "__main__":
    main()
