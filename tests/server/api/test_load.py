"""Tests of the page queue, the size limits, and clients that disconnect or stall."""

import asyncio
import json
import socket
import tempfile
from contextlib import closing, nullcontext
from http.client import HTTPConnection
from pathlib import Path

import httpx
import psutil
import pytest

from longread.api.responses import FileDownloadResponse
from longread.common import spooling
from tests.support.live_server import build_data_url, build_file_part, build_user_messages, start_live_server
from tests.support.pdfs import build_nested_forms_pdf, build_pdf
from tests.support.scripted_backend import ScriptedBackend, echo_text_layer, wait_until

# By route name, a function from a file's bytes to the request's path and its httpx options.
ROUTES = {
    "ocr": lambda file: ("/ocr", {"files": {"file": file}}),
    "ocr stream": lambda file: ("/ocr", {"files": {"file": file}, "data": {"stream": "true"}}),
    "mistral": lambda file: ("/v1/ocr", {"json": {"document": {"document_url": build_data_url(file)}}}),
    "chat": lambda file: ("/v1/chat/completions", {"json": {"messages": build_user_messages(build_file_part(file))}}),
    "chat stream": lambda file: (
        "/v1/chat/completions",
        {"json": {"messages": build_user_messages(build_file_part(file)), "stream": True}},
    ),
}


def post_file(server, route, file):
    path, request_options = ROUTES[route](file)
    return server.http_client.post(path, **request_options)


def start_raw_request(server, route, file, body_ratio=1.0):
    """Send the first `body_ratio` of the request for `route`, and return the open socket."""
    path, request_options = ROUTES[route](file)
    return server.send_raw_request(path, body_ratio, **request_options)


@pytest.fixture
def list_temp_files(tmp_path, monkeypatch):
    """A function that lists the server's temporary files, which are redirected to `tmp_path`."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return lambda: [*tmp_path.iterdir()]


@pytest.mark.parametrize("route", ROUTES)
def test_disconnect_cancels_generation_and_deletes_upload(server, backend, list_temp_files, route):
    backend.script = lambda _: asyncio.Event().wait()
    with start_raw_request(server, route, build_pdf("a", "b")):
        server.wait_until(lambda: backend.running_count == 2)
        assert (len(list_temp_files()), server.fetch_metrics()["queued_pages"]) == (1, 2)
    server.wait_until(lambda: not backend.running_count and not list_temp_files())


def test_disconnect_cancels_nonterminating_render(server, list_temp_files):
    for _ in range(2):  # Enough to block every render worker of a small machine.
        with start_raw_request(server, "ocr", build_nested_forms_pdf()):
            server.wait_until(lambda: server.fetch_metrics()["queued_pages"])
            server.wait_until(lambda: server.fetch_metrics()["queued_pages"] == 1)
        server.wait_until(lambda: not list_temp_files())
    assert server.http_client.post("/ocr", files={"file": build_pdf("a")}, timeout=30).json()["markdown"] == "a"


def test_aborted_upload_counts_as_499_and_stalled_upload_returns_408(server):
    initial_count = server.fetch_metrics().get("http_requests_total /ocr 499", 0)
    start_raw_request(server, "ocr", bytes(1_500_000), 0.9).close()
    server.wait_until(lambda: server.fetch_metrics().get("http_requests_total /ocr 499") == initial_count + 1)
    with start_raw_request(server, "chat", build_pdf("a"), 0.5) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_partial_headers_and_unread_response_time_out_but_idle_connection_stays_open(granite_processor):
    def is_stored_file_open():
        return any(file.path.endswith(file_id) for file in psutil.Process().open_files())

    with (
        start_live_server(ScriptedBackend(granite_processor).model, stall_seconds=2) as server,
        closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as idle_connection,
    ):
        idle_connection.request("GET", "/health")
        idle_connection.getresponse().read()
        file_id = server.http_client.post("/v1/files", files={"file": bytes(50_000_000)}).json()["id"]
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
            connection.sendall(b"GET /heal")
            assert connection.recv(1) == b""
        with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
            connection.sendall(f"GET /v1/files/{file_id}/content HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            assert connection.recv(12) == b"HTTP/1.1 200"
            assert is_stored_file_open()
            server.wait_until(lambda: not is_stored_file_open())
        idle_connection.request("GET", "/health")
        assert idle_connection.getresponse().read() == server.http_client.get("/health").content
        idle_connection.sock.sendall(b"GET /heal")
        assert idle_connection.sock.recv(1) == b""


def test_slow_pipelined_request_is_not_treated_as_stalled_client(granite_processor):
    async def echo_after_delay(request):
        await asyncio.sleep(2)
        return await echo_text_layer(request)

    backend = ScriptedBackend(granite_processor, echo_after_delay)
    with (
        start_live_server(backend.model, stall_seconds=0.5) as server,
        start_raw_request(server, "ocr", build_pdf("a")) as connection,
        connection.makefile("rb") as responses,
    ):
        body = json.dumps({"document": {"document_url": build_data_url(build_pdf("b"))}})
        headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        connection.sendall(f"POST /v1/ocr HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n{body}".encode())
        assert responses.read().count(b"HTTP/1.1 200") == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_disk_returns_503_instead_of_input_error(client, monkeypatch, tmp_path):
    (tmp_path / "file").symlink_to("/dev/full")
    monkeypatch.setattr(spooling, "create_temp_directory", lambda: nullcontext(tmp_path))
    response = client.post("/ocr", files={"file": build_pdf("a")})
    assert response.status_code == 503
    assert "no space left" in response.text


def test_body_with_too_many_json_values_or_form_fields_is_rejected(client):
    assert client.post("/v1/chat/completions", json={"messages": [{}] * 60_000}).status_code == 413
    assert "Too many fields" in client.post("/ocr", files={"file": b"a"}, data={"pages": ["1"] * 33}).text


def test_full_page_queue_returns_429_until_capacity_is_released(server, backend):
    backend.script = lambda _: asyncio.Event().wait()
    with start_raw_request(server, "ocr", build_pdf(*"a" * 150)):
        server.wait_until(lambda: server.fetch_metrics()["queued_pages"] == 150)
        for route in ROUTES:
            response = post_file(server, route, build_pdf(*"a" * 51))
            assert response.status_code == 429
            assert 1 <= int(response.headers["retry-after"]) <= 60
        with start_raw_request(server, "chat", build_pdf(*"a" * 50)):
            server.wait_until(lambda: server.fetch_metrics()["queued_pages"] == 200)
            with start_raw_request(server, "ocr", build_pdf("a"), 0) as connection:
                assert connection.recv(12) == b"HTTP/1.1 429"
    assert "http_requests_total other 429" not in server.fetch_metrics()
    backend.script = echo_text_layer
    server.wait_until(lambda: post_file(server, "ocr", build_pdf("a")).is_success)


def test_document_over_max_pages_is_rejected_but_page_subset_is_accepted(client):
    file = build_pdf(*[""] * 151)
    assert "limit is 150" in client.post("/ocr", files={"file": file}).json()["error"]["message"]
    assert client.post("/ocr", files={"file": file}, data={"pages": "151"}).is_success


def test_oversized_body_returns_413_with_content_length_or_chunked_encoding(server):
    with start_raw_request(server, "mistral", bytes(2**20), 0) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunks = (b" " * 2**16 for _ in range(17))
    headers = {"Content-Type": "application/json"}
    assert server.http_client.post("/v1/ocr", content=chunks, headers=headers).status_code == 413


def test_in_flight_body_quota_returns_429(server, backend):
    backend.script = lambda _: asyncio.Event().wait()
    file = build_pdf("a") + bytes(750_000)
    connections = [start_raw_request(server, "chat", file) for _ in range(8)]
    server.wait_until(lambda: server.fetch_metrics()["queued_pages"] == 8)
    assert post_file(server, "chat", file).status_code == 429
    for connection in connections:
        connection.close()


@pytest.mark.parametrize("route", ["ocr stream", "chat stream"])
def test_idle_stream_sends_keep_alive_comments(server, backend, route):
    lines = []
    path, request_options = ROUTES[route](build_pdf("a"))

    async def echo_after_first_line(request):
        await wait_until(lambda: lines)
        return await echo_text_layer(request)

    backend.script = echo_after_first_line
    with server.http_client.stream("POST", path, **request_options) as response:
        for line in response.iter_lines():
            lines.append(line)
    assert lines[0] == ": keep-alive"
    assert "data: [DONE]" in lines or "event: done" in lines


def test_short_request_is_not_starved_by_long_request_on_another_route(server, backend):
    for long_route, short_route in (("ocr", "chat"), ("chat", "ocr")):
        initial_count = backend.call_count
        with start_raw_request(server, long_route, build_pdf(*"a" * 128)):
            server.wait_until(lambda initial_count=initial_count: backend.call_count > initial_count)
            assert post_file(server, short_route, build_pdf("b")).status_code == 200
            assert backend.call_count - initial_count < 40
        server.wait_until(lambda: not server.fetch_metrics()["queued_pages"])


def test_disconnect_after_complete_body_counts_as_200(server, monkeypatch):
    async def read_chunks_then_sleep(response):
        async for chunk in read_chunks(response):
            yield chunk
        await asyncio.sleep(1)

    def fetch_status_counts():
        metrics = server.fetch_metrics()
        return [metrics.get(f"http_requests_total /ocr {status}", 0) for status in (200, 499)]

    read_chunks = FileDownloadResponse._read_chunks
    initial_counts = fetch_status_counts()
    monkeypatch.setattr(FileDownloadResponse, "_read_chunks", read_chunks_then_sleep)
    with httpx.Client(base_url=server.url, headers=server.http_client.headers, trust_env=False) as client:
        assert client.post("/ocr", files={"file": build_pdf("a")}).json()["markdown"] == "a"
    server.wait_until(lambda: fetch_status_counts() != initial_counts)
    assert fetch_status_counts() == [initial_counts[0] + 1, initial_counts[1]]
