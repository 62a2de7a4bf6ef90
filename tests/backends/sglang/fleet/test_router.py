"""Mixed workers, and sglang-router. The package's last test is here, since it kills a shared worker."""

import asyncio
import io
from contextlib import aclosing

import pytest

from bench.sglang_servers import start_router
from longread.common.settings import Settings
from longread.reader.async_reader import AsyncReader
from longread_backends.protocol.errors import ModelError
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from tests.support import fleet, parity
from tests.support.engines import collect_token_ids
from tests.support.fleet import WINDOW_SIZE, needs_sglang
from tests.support.scripted_backend import wait_until

pytestmark = needs_sglang


@pytest.mark.slow
def test_server_without_plugin_or_with_other_model_is_rejected(
    tiny_unlimited_checkpoint, tiny_granite_checkpoint, stock_server, retracting_worker
):
    with pytest.raises(ModelError, match="wrong attention mask"):
        fleet.generate_concurrently(stock_server, tiny_unlimited_checkpoint, [])
    with pytest.raises(ModelError, match="not the front end's model"):
        fleet.generate_concurrently(retracting_worker.server, tiny_granite_checkpoint, [])


def test_closing_stream_aborts_request_behind_router(tiny_unlimited_checkpoint, retracting_worker):
    request = GenerationRequest((5, 6), SamplingParams(30_000, no_repeat_ngram=parity.NO_REPEAT_NGRAM))

    async def close_after_first_chunk(router, get_steps):
        async with fleet.connect_backend(router, tiny_unlimited_checkpoint) as backend:
            async with aclosing(backend.generate(request)) as chunks:
                await anext(chunks)
            await wait_until(lambda: any(step["decoding"] for step in get_steps()) and not get_steps()[-1]["holders"])

    with start_router(retracting_worker.server) as router, retracting_worker.record_steps() as get_steps:
        asyncio.run(close_after_first_chunk(router, get_steps))
    assert len(get_steps()) < 2000


@pytest.mark.slow
def test_output_of_stock_worker_behind_router_is_never_used(
    tiny_unlimited_checkpoint, engine_harness, stock_server, small_pool_worker, caplog
):
    request = GenerationRequest((5, 6, 7), SamplingParams(parity.OUTPUT_LENGTH, no_repeat_ngram=parity.NO_REPEAT_NGRAM))
    with start_router(stock_server, small_pool_worker.server) as router:
        outputs = [fleet.generate_concurrently(router, tiny_unlimited_checkpoint, [request])[0] for _ in range(3)]
    (expected_chunks,) = engine_harness.run_requests([request], window=WINDOW_SIZE)
    assert [*map(collect_token_ids, outputs)] == [collect_token_ids(expected_chunks)] * 3
    assert "without Longread's plugin" in caplog.text


@pytest.mark.slow
def test_document_is_unchanged_when_worker_is_killed_during_generation(
    tiny_unlimited_checkpoint, retracting_worker, small_pool_worker, caplog
):
    first_image, *other_images = (parity.create_noise_image((200 + index, 200)) for index in range(6))
    buffer = io.BytesIO()
    first_image.save(buffer, "TIFF", save_all=True, append_images=other_images)
    tiff_bytes = buffer.getvalue()

    async def read_document(**settings):
        reader = AsyncReader(Settings(model=tiny_unlimited_checkpoint.name, **settings))
        async with (
            aclosing(reader),
            reader.open_pipeline(tiff_bytes, pages_per_pass=1, raw_max_tokens_per_page=200, draft=False) as pipeline,
        ):
            return await pipeline.collect_document()

    async def read_and_kill_worker(router, get_steps):
        read_task = asyncio.create_task(read_document(backend=router.url))
        await wait_until(lambda: sum(step["decoding"] > 0 for step in get_steps()) > 3 * WINDOW_SIZE)
        small_pool_worker.server.kill_process_group()
        return await read_task

    expected = asyncio.run(read_document(device="cpu", dtype="float32"))
    with (
        start_router(retracting_worker.server, small_pool_worker.server) as router,
        small_pool_worker.record_steps() as get_steps,
    ):
        document = asyncio.run(read_and_kill_worker(router, get_steps))
    assert "broke off" in caplog.text
    expected_pages = [(page.number, page.markdown) for page in expected.pages]
    assert [(page.number, page.markdown) for page in document.pages] == expected_pages
    assert len({page.markdown for page in document.pages}) == 6
    assert document.usage.completion_tokens == expected.usage.completion_tokens
