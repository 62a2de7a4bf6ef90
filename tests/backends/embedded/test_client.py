"""`EmbeddedBackend` with a real engine process."""

import asyncio
import shutil
from contextlib import aclosing, asynccontextmanager

import psutil
import pytest

from longread_backends.embedded.client import EmbeddedBackend
from longread_backends.model_executor.engine_args import EngineArgs
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.protocol.backend import BackendStats
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from tests.support.scripted_backend import wait_until

LONG_REQUEST = GenerationRequest((1, 2, 3), SamplingParams(max_tokens=590, temperature=1, seed=0))


@asynccontextmanager
async def start_backend(checkpoint):
    """Yield a started backend and its engine process."""
    existing_children = psutil.Process().children()
    async with aclosing(EmbeddedBackend(EngineArgs(checkpoint, window=8))) as backend:
        await backend.start()
        (process,) = (child for child in psutil.Process().children() if child not in existing_children)
        yield backend, process


async def drain_stream(stream):
    """Consume `stream`, and return its `FinishInfo`."""
    return [chunk async for chunk in stream][-1].finish_info


def test_closing_stream_frees_kv_slots_immediately(tiny_granite_checkpoint):
    async def run_scenario():
        async with start_backend(tiny_granite_checkpoint) as (backend, process):
            async with aclosing(backend.generate(LONG_REQUEST)) as stream:
                await anext(stream)
                assert backend.get_stats().kv_token_count > 0
            await drain_stream(backend.generate(GenerationRequest((1,), SamplingParams(max_tokens=2))))
            assert backend.get_stats() == BackendStats()
        assert not process.is_running()

    asyncio.run(run_scenario())


def test_killed_engine_fails_its_requests_and_restarts(tiny_granite_checkpoint):
    async def run_scenario():
        async with start_backend(tiny_granite_checkpoint) as (backend, process):
            stream = backend.generate(LONG_REQUEST)
            await anext(stream)
            process.kill()
            with pytest.raises(BackendError, match="The engine died"):
                await drain_stream(stream)
            assert not backend.is_healthy()
            assert (await drain_stream(backend.generate(LONG_REQUEST))).peak_kv_tokens == 3 + 8
            assert backend.is_healthy()

    asyncio.run(run_scenario())


def test_failed_engine_restart_is_retried(tiny_granite_checkpoint, tmp_path, caplog):
    model_directory = shutil.copytree(tiny_granite_checkpoint.directory, tmp_path / "model")

    async def run_scenario():
        async with start_backend(resolve_checkpoint(str(model_directory))) as (backend, process):
            model_directory.rename(tmp_path / "moved")
            process.kill()
            await wait_until(lambda: "has no config.json" in caplog.text)
            (tmp_path / "moved").rename(model_directory)
            await wait_until(backend.is_healthy)

    asyncio.run(run_scenario())
