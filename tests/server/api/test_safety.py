"""Tests of authentication, origin checks, isolation between API keys, and the rejection of unsafe input."""

import io
import logging
import socket
import struct
import zlib

import httpx
import pytest

from tests.support import SAMPLE_PDF_PATH
from tests.support.live_server import (
    API_KEY,
    OTHER_API_KEY,
    build_auth_headers,
    build_image_part,
    build_user_messages,
    start_live_server,
)
from tests.support.pdfs import build_pdf, build_png
from tests.support.scripted_backend import ScriptedBackend, echo_text_layer


def test_all_api_routes_except_probes_and_signed_download_require_api_key(server):
    paths = server.http_client.get("/openapi.json").json()["paths"]
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        for headers in ({}, build_auth_headers("wrong"), build_auth_headers(API_KEY[:-1]), {"Authorization": API_KEY}):
            routes = ((method, path) for path, methods in paths.items() for method in methods)
            public_paths = {
                path for method, path in routes if client.request(method, path, headers=headers).status_code != 401
            }
            assert public_paths == {"/health", "/ready", "/v1/files/{id}/download"}
        assert client.get("/v1/models", headers={"Authorization": f"bearer  {OTHER_API_KEY}"}).is_success


@pytest.mark.parametrize(("settings", "ip_address_status"), [({}, 403), ({"no_auth": True}, 200)])
def test_server_without_api_key_rejects_foreign_host_or_origin(granite_processor, settings, ip_address_status):
    with start_live_server(ScriptedBackend(granite_processor).model, allow_host="OCR.test:80", **settings) as server:
        status_by_host = dict.fromkeys(("localhost:1", "[::1]:8000", "[::1]", "127.0.0.1", "ocr.test"), 200)
        status_by_host |= dict.fromkeys(("other.test", "localhost.other.test", "127.0.0.1.other.test"), 403)
        status_by_host["192.0.2.1:8000"] = ip_address_status
        for host, expected_status in status_by_host.items():
            assert server.http_client.get("/health", headers={"Host": host}).status_code == expected_status, host
        status_by_origin = {server.url: 200, "http://other.test": 403, "null": 403, "http://127.0.0.1:1": 403}
        for origin, expected_status in status_by_origin.items():
            response = server.http_client.post("/ocr", files={"file": build_pdf("")}, headers={"Origin": origin})
            assert response.status_code == expected_status


def test_attachment_url_is_not_fetched_and_path_is_not_read(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        for url in (
            f"http://127.0.0.1:{listener.getsockname()[1]}/a.pdf",
            SAMPLE_PDF_PATH.as_uri(),
            str(SAMPLE_PDF_PATH),
            "./examples/a",
        ):
            part = {"type": "image_url", "image_url": {"url": url}}
            bodies = {
                "/v1/ocr": {"document": {"document_url": url}},
                "/v1/chat/completions": {"messages": build_user_messages(part)},
            }
            for path, body in bodies.items():
                assert "fetches no URL and reads no path" in client.post(path, json=body).json()["error"]["message"]
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_each_api_key_has_its_own_cache_salt(client, backend):
    cache_salts = []

    async def record_cache_salt(request):
        cache_salts.append(request.cache_salt)
        return await echo_text_layer(request)

    backend.script = record_cache_salt
    for api_key in (API_KEY, OTHER_API_KEY):
        client.post("/ocr", files={"file": build_pdf("a")}, headers=build_auth_headers(api_key))
        client.post(
            "/v1/chat/completions",
            json={"messages": build_user_messages(build_image_part(build_png("a")))},
            headers=build_auth_headers(api_key),
        )
    assert cache_salts[0] == cache_salts[1] != cache_salts[2] == cache_salts[3]
    assert API_KEY not in cache_salts[0]


def test_internal_error_is_logged_without_document_text(client, backend, caplog):
    async def raise_with_document_text(request):
        raise KeyError(request.draft_text_layers[0][0].text)

    backend.script = raise_with_document_text
    secret = "Confidential"
    with caplog.at_level(logging.INFO):
        response = client.post("/ocr", files={"file": build_pdf(secret)}, headers={"X-Request-ID": "mine-1"})
    assert (response.status_code, response.headers["x-request-id"]) == (500, "mine-1")
    assert "KeyError" in caplog.text
    assert secret not in caplog.text + response.text


def test_image_over_pixel_limit_is_rejected_from_its_header(client):
    header = b"IHDR" + struct.pack(">II5B", 20_000, 20_000, 8, 2, 0, 0, 0)
    file = build_png("a")[:12] + header + struct.pack(">I", zlib.crc32(header)) + build_png("a")[33:]
    response = client.post("/ocr", files={"file": io.BytesIO(file)})
    assert response.status_code == 413
    assert "250 million pixels" in response.text


@pytest.mark.parametrize(
    ("body", "content_type", "expected_message"),
    [
        (b'{"messages": ', "application/json", "not JSON"),
        (b"[" * 100_000, "application/json", "recursion"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "application/json", "not JSON"),
        (b'{"temperature": NaN}', "application/json", "not JSON"),
        (b"{}", "text/plain", "Content-Type: application/json"),
        (b"", "application/json", "body"),
    ],
    ids=range(6),
)
def test_malformed_json_body_returns_400(client, body, content_type, expected_message):
    response = client.post("/v1/chat/completions", content=body, headers={"Content-Type": content_type})
    assert response.status_code == 400
    assert expected_message in response.json()["error"]["message"]
