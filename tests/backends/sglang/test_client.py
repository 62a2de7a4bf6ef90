"""`SglangBackend` against a fake server, which injects faults that a real one cannot produce on demand."""

import asyncio
import json
import socket
from contextlib import aclosing, asynccontextmanager

import pytest
from aiohttp import ClientTimeout, test_utils, web

from longread_backends import sglang
from longread_backends.protocol.errors import BackendError, ModelError
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_backends.sglang import client, remote
from longread_backends.sglang.generate_stream import SglangAddress
from longread_backends.sglang.payload import compute_model_fingerprint
from tests.support.engines import collect_token_ids
from tests.support.fleet import collect_chunks
from tests.support.scripted_backend import wait_until

PROMPT_TOKEN_IDS = (7, 7)
OUTPUT_LENGTH = 6


@pytest.fixture(autouse=True)
def _short_timeouts(monkeypatch):
    monkeypatch.setattr(client, "_OUTAGE_RETRY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(client, "_OUTAGE_TIMEOUT_SECONDS", 2)
    monkeypatch.setattr(remote, "_HEALTH_CHECK_INTERVAL_SECONDS", 0.01)


class FakeSglangWorker:
    """Generates each token's position as its id.

    Each POST consumes one of `faults`: an HTTP `status`, overrides for the `fingerprint`, or `truncate_after` events.
    """

    def __init__(self, checkpoint):
        self.fingerprint = {
            "sglang_version": sglang.SUPPORTED_SGLANG_VERSION,
            "model_fingerprint": compute_model_fingerprint(checkpoint),
            "window": 16,
        }
        self.faults = []
        self.health_status = 200
        self.attempt_count = 0

    async def handle_request(self, request):
        if request.headers.get("Authorization") != "Bearer key":
            return web.Response(status=401)
        if request.method == "GET":
            return web.json_response({"model_path": "/no/such/directory"}, status=self.health_status)
        body = await request.json()
        fault = self.faults.pop(0) if self.faults else {}
        self.attempt_count += 1
        if "status" in fault:
            return web.Response(status=fault["status"], text="injected\nfault")
        start = len(body["input_ids"])
        token_ids = range(start, start + body["sampling_params"]["max_new_tokens"])
        events = list(format_events(token_ids, self.fingerprint | fault.get("fingerprint", {})))
        complete_count = fault.get("truncate_after", len(events))
        return web.Response(text="".join(events[:complete_count]) + "".join(events[complete_count:])[:30])


def format_events(token_ids, fingerprint):
    """Yield one server-sent event for each token, with the plugin's fields in `meta_info`."""
    finish_info = {"reason": "length", "forward_passes": len(token_ids), "peak_kv_tokens": 1}
    for token_id in token_ids:
        step_metadata = {
            "draft_token_count": 0,
            "accepted_token_count": 0,
            "kv_usage": 0.5,
            "finish_info": finish_info if token_id == token_ids[-1] else None,
        }
        token_metadata = {"logprob": -1, "is_forced": False, "top_logprobs": [], "step_metadata": step_metadata}
        meta_info = {
            "longread_worker_fingerprint": [fingerprint] if token_id == token_ids[0] else [],
            "longread_token_metadata": [token_metadata],
        }
        yield f"data: {json.dumps({'output_ids': [token_id], 'meta_info': meta_info})}\n\n"


@asynccontextmanager
async def start_fake_server(checkpoint, api_key="key"):
    """Yield the fake worker, a started backend that is connected to it, and that backend's `RemoteSglangServer`."""
    app = web.Application()
    worker = FakeSglangWorker(checkpoint)
    app.router.add_route("*", "/{path}", worker.handle_request)
    async with test_utils.TestServer(app) as http_server:
        server = remote.RemoteSglangServer(SglangAddress(str(http_server.make_url("")).rstrip("/"), api_key))
        async with aclosing(client.SglangBackend(server, checkpoint, 16)) as backend:
            await backend.start()
            yield worker, backend, server


def generate_with_faults(checkpoint, faults):
    async def run_scenario():
        async with start_fake_server(checkpoint) as (worker, backend, _):
            worker.faults = [*faults]
            return await collect_chunks(backend, GenerationRequest(PROMPT_TOKEN_IDS, SamplingParams(OUTPUT_LENGTH)))

    return asyncio.run(run_scenario())


@pytest.mark.parametrize(
    "faults",
    [
        [],
        [{"truncate_after": 1}] * 5,
        [{"truncate_after": 2}, {"status": 503}, {"status": 429}, {"truncate_after": 0}, {"truncate_after": 0}],
        [{"fingerprint": {"window": None}}, {"truncate_after": 3}, {"fingerprint": {"model_fingerprint": "other"}}],
    ],
)
def test_generation_resumes_after_transient_faults(tiny_unlimited_checkpoint, faults):
    chunks = generate_with_faults(tiny_unlimited_checkpoint, faults)
    assert collect_token_ids(chunks) == [2, 3, 4, 5, 6, 7]
    assert chunks[-1].finish_info.forward_passes == OUTPUT_LENGTH


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            {"fingerprint": {"sglang_version": "1.0.1"}},
            f"{sglang.SUPPORTED_SGLANG_VERSION} only, and a worker has 1.0.1",
        ),
        ({"fingerprint": {"window": None}}, "another model or window"),
        ({"truncate_after": 0}, "broke off"),
        ({"status": 413}, "returned status 413: injected fault"),
        ({"status": 503}, "returned status 503"),
    ],
)
def test_persistent_fault_raises_error_with_its_cause(tiny_unlimited_checkpoint, fault, message):
    with pytest.raises(BackendError, match=message):
        generate_with_faults(tiny_unlimited_checkpoint, [fault] * 1000)


def test_outage_timeout_is_shared_by_requests_and_health_reports_outage(tiny_unlimited_checkpoint):
    request = GenerationRequest(PROMPT_TOKEN_IDS, SamplingParams(1))

    async def run_scenario():
        async with start_fake_server(tiny_unlimited_checkpoint) as (worker, backend, _):
            worker.health_status = 503
            worker.faults = [{"status": 503}] * 1000
            await wait_until(lambda: not backend.is_healthy())
            for _ in range(2):
                worker.attempt_count = 0
                with pytest.raises(BackendError):
                    await collect_chunks(backend, request)
            assert worker.attempt_count == 1
            await asyncio.sleep(2.1)  # A later outage starts a new timeout.
            worker.health_status = 200
            worker.faults = [{"status": 503}] * 3
            await wait_until(backend.is_healthy)
            assert collect_token_ids(await collect_chunks(backend, request)) == [2]

    asyncio.run(run_scenario())


def test_missing_api_key_and_missing_local_model_name_the_setting(tiny_unlimited_checkpoint):
    async def run_scenario():
        with pytest.raises(ModelError, match="LONGREAD_BACKEND_KEY"):
            async with start_fake_server(tiny_unlimited_checkpoint, api_key=None):
                pass
        async with start_fake_server(tiny_unlimited_checkpoint) as (_, _, server):
            with pytest.raises(ModelError, match=r"/no/such/directory .* --model"):
                await asyncio.to_thread(server.resolve_checkpoint)

    asyncio.run(run_scenario())


@pytest.mark.parametrize(
    ("installed_version", "is_accepted"),
    [(f"{sglang.SUPPORTED_SGLANG_VERSION}+cpu", True), ("1.0.1", False), ("0.5.22", False)],
)
def test_only_supported_sglang_version_is_accepted(monkeypatch, installed_version, is_accepted):
    monkeypatch.setattr(sglang, "version", lambda _: installed_version)
    if is_accepted:
        assert sglang.check_sglang_version() is None
    else:
        with pytest.raises(ModelError, match=installed_version):
            sglang.check_sglang_version()


def test_timeout_is_reported_as_no_response(monkeypatch):
    monkeypatch.setattr(remote, "_GET_TIMEOUT", ClientTimeout(total=0.05))
    with socket.create_server(("127.0.0.1", 0)) as silent_socket:
        server = remote.RemoteSglangServer(SglangAddress(f"http://127.0.0.1:{silent_socket.getsockname()[1]}", None))
        with pytest.raises(ModelError, match=r"\(no response\)"):
            server.resolve_checkpoint()
