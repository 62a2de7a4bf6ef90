"""The first-run check of a default model that has never been tested on its released weights."""

import asyncio
import socket
from contextlib import aclosing
from dataclasses import replace

import pytest

from longread.api.server import ApiServer
from longread.cli import ocr
from longread.cli.check import run_sample_check
from longread.common.settings import ServerSettings, Settings
from longread.reader.async_reader import AsyncReader
from longread.runtime import model_resolution
from longread.sample import verification
from longread_backends.models.checkpoint import Checkpoint
from longread_backends.protocol.errors import BackendError, ModelError
from tests.support import GRANITE_MODEL_ID, SAMPLE_PDF_PATH
from tests.support.sample import create_transcribing_backend
from tests.support.scripted_backend import wait_until

SAMPLE_REQUEST_COUNT = 3  # two single pages and one page group


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "longread"


def corrupt_words(output):
    return output.replace("a", "u")


def create_default_model(backend, **changes):
    return replace(backend.model, needs_verification=True, **changes)


def load_model(model):
    async def main():
        async with aclosing(AsyncReader(Settings(), lambda _: model)) as reader:
            await reader.load_model()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"device": "cuda"}, True),
        ({"device": "cuda", "model": "baidu/Unlimited-OCR"}, False),
        ({"device": "cpu"}, False),
    ],
)
def test_only_untested_default_model_needs_verification(
    tiny_unlimited_checkpoint, tiny_granite_checkpoint, monkeypatch, settings, expected
):
    directories = {
        "baidu/Unlimited-OCR": tiny_unlimited_checkpoint.directory,
        GRANITE_MODEL_ID: tiny_granite_checkpoint.directory,
    }
    monkeypatch.setattr(model_resolution, "resolve_checkpoint", lambda name: Checkpoint(name, directories[name]))
    assert model_resolution.find_model(Settings(**settings)).needs_verification == expected


def test_result_is_cached_per_checkpoint_device_and_version(unlimited_processor, monkeypatch):
    def count_requests(device_description="a GPU", **changes):
        backend = create_transcribing_backend(unlimited_processor)
        backend.device_description = device_description
        load_model(create_default_model(backend, **changes))
        return backend.call_count

    assert [count_requests(), count_requests()] == [SAMPLE_REQUEST_COUNT, 0]
    assert count_requests(revision="newer") == count_requests("another GPU") == SAMPLE_REQUEST_COUNT
    monkeypatch.setattr(verification, "version", lambda _: "99")
    assert count_requests() == SAMPLE_REQUEST_COUNT


def test_cached_failure_blocks_startup_until_a_check_passes(unlimited_processor):
    for is_first_start in (True, False):
        backend = create_transcribing_backend(unlimited_processor, corrupt_words)
        with pytest.raises(ModelError, match=r"misreads the built-in sample on a script: .*% of the words of page 1"):
            load_model(create_default_model(backend))
        assert (backend.call_count > 0) == is_first_start
        assert not backend.is_loaded
    backend = create_transcribing_backend(unlimited_processor)
    assert asyncio.run(run_sample_check(create_default_model(backend), Settings())) == 0
    load_model(create_default_model(backend))
    assert backend.call_count == SAMPLE_REQUEST_COUNT


@pytest.mark.parametrize("failing_prefix", ["<|det|>", "<PAGE>"], ids=["single page", "page group"])
def test_backend_error_is_not_cached_as_a_verification_failure(unlimited_processor, failing_prefix):
    def raise_backend_error(output):
        if output.startswith(failing_prefix):
            raise BackendError("The engine died.")
        return output

    with pytest.raises(BackendError, match=r"sample could not be read\. The engine died"):
        load_model(create_default_model(create_transcribing_backend(unlimited_processor, raise_backend_error)))
    backend = create_transcribing_backend(unlimited_processor)
    load_model(create_default_model(backend))
    assert backend.call_count == SAMPLE_REQUEST_COUNT


def test_unwritable_cache_only_logs_a_warning(unlimited_processor, cache_directory, caplog):
    cache_directory.write_text("a file, where a directory is needed")
    load_model(create_default_model(create_transcribing_backend(unlimited_processor)))
    assert "cannot be saved" in caplog.text


def test_reader_is_not_ready_during_verification_and_metrics_exclude_it(unlimited_processor):
    backend = create_transcribing_backend(unlimited_processor)
    transcribe = backend.script
    may_respond = asyncio.Event()

    async def wait_and_transcribe(request):
        await may_respond.wait()
        return await transcribe(request)

    async def main():
        async with aclosing(AsyncReader(Settings(), lambda _: create_default_model(backend))) as reader:
            load_task = asyncio.create_task(reader.load_model())
            await wait_until(lambda: backend.running_count)
            assert (backend.is_healthy(), reader.is_ready, reader.is_backend_down) == (True, False, False)
            may_respond.set()
            await load_task
            assert reader.is_ready
            (page_counter,) = reader.metrics.finished_pages.collect()
            assert sum(sample.value for sample in page_counter.samples if sample.name.endswith("_total")) == 0

    backend.script = wait_and_transcribe
    asyncio.run(main())


def test_server_startup_raises_the_verification_failure(unlimited_processor, tmp_path):
    model = create_default_model(create_transcribing_backend(unlimited_processor, corrupt_words))
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(ModelError, match="misreads"):
        asyncio.run(ApiServer(model, ServerSettings(data_dir=str(tmp_path / "data"))).serve_requests(listener))


@pytest.mark.parametrize("is_directory_run", [False, True])
def test_ocr_command_writes_no_result_after_a_verification_failure(unlimited_processor, tmp_path, is_directory_run):
    model = create_default_model(create_transcribing_backend(unlimited_processor, corrupt_words))
    options = {
        "inputs": [str(SAMPLE_PDF_PATH.parent if is_directory_run else SAMPLE_PDF_PATH)],
        "output": f"{tmp_path / 'results'}/",
    }
    with pytest.raises(ModelError, match="misreads"):
        ocr.run_command(options, lambda _: model)
    assert not [*(tmp_path / "results").rglob("*.md")]
