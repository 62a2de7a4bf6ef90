"""`longread serve`, as a process, with real engines."""

import asyncio
import io
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx
import openai
import psutil
import pymupdf
import pytest

from bench.clients import post_document
from bench.servers import SERVE_COMMAND, list_render_workers, start_longread_server
from longread_backends.sglang.port import reserve_port
from tests.support import GRANITE_MODEL_ID, SAMPLE_PDF_PATH, chats
from tests.support.docling import convert_with_docling
from tests.support.live_server import build_auth_headers, build_file_part, build_user_messages
from tests.support.pdfs import build_pdf
from tests.support.scripted_backend import wait_until

TABLE_ROW = "| 1.00 | 2.006 | 40.1 | 29.9 |"


def wait_for_nonzero_metric(server, series):
    asyncio.run(wait_until(lambda: chats.fetch_metrics(server)[series]))


def build_second_page_pdf():
    (document := pymupdf.open(SAMPLE_PDF_PATH)).select([1])
    return document.tobytes()


@pytest.mark.slow
def test_sigterm_drains_a_running_request_and_leaves_no_process_or_file():
    scan = io.BytesIO(pymupdf.open(SAMPLE_PDF_PATH)[1].get_pixmap(dpi=150).tobytes("png"))
    with start_longread_server("--api-key=secret-key", "--api-key=another") as server, ThreadPoolExecutor() as threads:
        server.http_client.headers.update(build_auth_headers("secret-key") | {"X-Request-ID": "mine-1"})
        server.http_client.post("/v1/files", files={"file": ("secret-name", b"a")}).raise_for_status()
        response = threads.submit(
            server.http_client.post, "/ocr", files={"file": scan}, data={"password": "secret-word"}
        )
        wait_for_nonzero_metric(server, "num_requests_running")
        children = server.process.children()
        server.process.terminate()
        asyncio.run(wait_until(lambda: "Waiting for connections" in server.read_log()))
        with pytest.raises(httpx.ConnectError):
            httpx.get(f"{server.url}/health", trust_env=False)
        (page,) = response.result().json()["pages"]
        assert (server.process.wait(30), [*server.scratch_directory.glob("longread*")]) == (0, [])
        log = server.read_log()
    assert (page["status"], page["width"], TABLE_ROW in page["markdown"]) == ("ok", 1240, True)
    assert "[mine-1] POST /ocr 200" in log
    assert not [word for word in ("Traceback", "secret", "2.006") if word in log]
    assert children
    assert not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children)


def test_chat_matches_reference_survives_killed_children_and_fails_at_drain_timeout(
    tiny_unlimited_checkpoint, tmp_path
):
    endless_request = {"messages": build_user_messages("a"), "custom_params": {"ngram_size": 3, "window_size": 99}}
    with (
        start_longread_server(model=tiny_unlimited_checkpoint.name, dtype="float32", drain_seconds=1) as server,
        ThreadPoolExecutor() as threads,
    ):
        chats.assert_chat_matches_reference(server, tiny_unlimited_checkpoint, tmp_path)
        chats.assert_kv_is_reported_and_freed(server)
        response = threads.submit(server.http_client.post, "/v1/chat/completions", json=endless_request)
        wait_for_nonzero_metric(server, "num_requests_running")
        assert list_render_workers(server)
        for child in server.process.children():
            child.kill()
        assert (response.result().status_code, "engine died" in response.result().text) == (503, True)
        server.http_client.post(
            "/v1/chat/completions",
            json={"messages": build_user_messages(build_file_part(build_pdf("a"))), "max_tokens": 1},
        ).raise_for_status()
        responses = [
            threads.submit(server.http_client.post, "/v1/chat/completions", json=endless_request | {"stream": stream})
            for stream in (0, 1)
        ]
        asyncio.run(wait_until(lambda: chats.fetch_metrics(server)["kv_prefix_tokens"] == 4))
        server.process.terminate()
        assert [(future.result().status_code, "shutting down" in future.result().text) for future in responses] == [
            (503, True),
            (200, True),
        ]
        assert (server.process.wait(30), "Traceback" in server.read_log()) == (0, False)


@pytest.mark.slow
def test_released_model_serves_docling_and_prediction_reduces_forward_passes_with_same_output():
    scan = chats.build_image_part(pymupdf.open(SAMPLE_PDF_PATH)[1].get_pixmap(dpi=144).tobytes("png"))
    with start_longread_server() as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        assert TABLE_ROW.replace(" ", "").replace("1.00", "1") in convert_with_docling(
            build_second_page_pdf(), server.url, "none"
        ).replace(" ", "").replace("1.00", "1")
        plain, drafted = (
            client.chat.completions.create(model=GRANITE_MODEL_ID, messages=build_user_messages(part))
            for part in (scan, build_file_part(build_second_page_pdf()))
        )
        text = plain.choices[0].message.content
        prediction = {"type": "content", "content": text.replace("2.006", "two seconds")}
        predicted = client.chat.completions.create(
            model=GRANITE_MODEL_ID, messages=build_user_messages(scan), prediction=prediction
        )
    assert (predicted.choices[0].message.content, "<fcel>2.006" in drafted.choices[0].message.content) == (text, True)
    assert 4 * predicted.usage.forward_passes < plain.usage.forward_passes > 2 * drafted.usage.forward_passes


@pytest.mark.slow
def test_server_raises_the_open_file_soft_limit(tiny_granite_checkpoint):
    async def send_many_requests(url):
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            responses = await asyncio.gather(*(post_document(session, "ocr", file) for file in [build_pdf("")] * 200))
            return {(await response.json())["pages"][0]["status"] for response in responses}

    with start_longread_server(
        program=("sh", "-c", 'ulimit -Sn 100; exec "$@"', "sh", *SERVE_COMMAND), model=tiny_granite_checkpoint.name
    ) as server:
        assert asyncio.run(send_many_requests(server.url)) == {"blank"}


@pytest.mark.slow
def test_second_ctrl_c_ends_the_drain(tiny_unlimited_checkpoint):
    endless_request = {"messages": build_user_messages("a"), "custom_params": {"ngram_size": 3, "window_size": 99}}
    with start_longread_server(model=tiny_unlimited_checkpoint.name) as server, ThreadPoolExecutor() as threads:
        response = threads.submit(server.http_client.post, "/v1/chat/completions", json=endless_request)
        wait_for_nonzero_metric(server, "num_requests_running")
        server.process.send_signal(signal.SIGINT)
        asyncio.run(wait_until(lambda: "Waiting for connections" in server.read_log()))
        server.process.send_signal(signal.SIGINT)
        assert (response.result().status_code, server.process.wait(30), "Traceback" in server.read_log()) == (
            503,
            0,
            False,
        )


def test_non_loopback_address_requires_an_api_key():
    run = subprocess.run([*SERVE_COMMAND, "--host=0.0.0.0", "--port=0"], capture_output=True, text=True)
    assert (run.returncode, "--api-key" in run.stderr, "Listening" in run.stderr) == (2, True, False)


@pytest.mark.parametrize(("options", "cause"), [([], "Cannot listen"), (["--port=0", "--device=x"], "the device x")])
def test_startup_failure_exits_1_with_the_cause(options, cause):
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        run = subprocess.run(
            [*SERVE_COMMAND, f"--port={occupied_socket.getsockname()[1]}", *options], capture_output=True, text=True
        )
    assert (run.returncode, "Traceback" in run.stderr) == (1, False)
    assert cause in run.stderr.splitlines()[-1]


def test_port_bound_during_the_download_is_reported(tiny_unlimited_checkpoint):
    program = """
import socket, sys
from longread import cli
from longread.runtime import model_resolution

def find_model(settings, real=model_resolution.find_model, competing_sockets=[]):
    competing_sockets.append(socket.create_server(("127.0.0.1", settings.port)))
    return real(settings)

model_resolution.find_model = find_model
sys.exit(cli.main(sys.argv[1:]))
"""
    with reserve_port() as port:
        command = [
            sys.executable,
            "-c",
            program,
            "serve",
            f"--port={port}",
            f"--model={tiny_unlimited_checkpoint.name}",
        ]
        run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (run.returncode, "Traceback" in run.stderr) == (1, False)
    assert f"Cannot listen on 127.0.0.1 port {port}" in run.stderr
