"""Clients of real SGLang workers that run a tiny Unlimited-OCR."""

import asyncio
import json
import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from bench import sglang_servers
from bench.sglang_servers import SGLANG_BIN_DIRECTORY, SglangSubprocess
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.text_lines import TextLine, TextSpan

WINDOW_SIZE = 16
MAX_DRAFT_LENGTH = 31

needs_sglang = pytest.mark.skipif(
    not (SGLANG_BIN_DIRECTORY.is_dir() or "CI" in os.environ),
    reason="SGLang needs Linux and Python 3.12; `make test` found none",
)


@dataclass
class InstrumentedWorker:
    server: SglangSubprocess
    kv_pool_slot_count: int
    step_log_path: Path

    @contextmanager
    def record_steps(self):
        """Yield a function that returns the scheduler steps logged since entry."""
        self.step_log_path.write_text("")
        yield lambda: [json.loads(line) for line in self.step_log_path.read_text().split("\n")[:-1]]


def assert_kv_usage_is_bounded(steps):
    """Assert that each request holds at most its prompt, a window and a draft, between and during decode steps."""
    assert steps
    for step in steps:
        bound = sum(
            prompt_length + WINDOW_SIZE + (MAX_DRAFT_LENGTH if has_drafts else 0)
            for prompt_length, has_drafts in step["holders"]
        )
        assert max(step["between"], step.get("during", 0)) <= bound


def list_prefill_chunks(steps):
    return [chunk for step in steps for chunk in step["chunks"]]


def with_draft_token_ids(request, token_ids):
    """Return `request` with a text layer from which `sglang_spy` drafts `token_ids`."""
    return replace(
        request, draft_text_layers=((TextLine((TextSpan(json.dumps(token_ids)),), BoundingBox(0, 0, 1, 1)),),)
    )


def connect_backend(server, checkpoint, window=WINDOW_SIZE):
    return sglang_servers.connect_backend(server, checkpoint, window)


async def collect_chunks(backend, request):
    return [chunk async for chunk in backend.generate(request)]


def generate_concurrently(server, checkpoint, requests, window=WINDOW_SIZE):
    """Return each request's chunks or error."""

    async def generate_all():
        async with connect_backend(server, checkpoint, window) as backend:
            return await asyncio.gather(
                *(collect_chunks(backend, request) for request in requests), return_exceptions=True
            )

    return asyncio.run(generate_all())
