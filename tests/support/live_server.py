"""The real server on a thread of the test's process, so that a test can script its model."""

import asyncio
import base64
import socket
import tempfile
import threading
from contextlib import contextmanager

import httpx

from bench.servers import parse_metrics
from longread.api.server import ApiServer
from longread.common.settings import ServerSettings
from tests.support.scripted_backend import wait_until

API_KEY = "first-key"
OTHER_API_KEY = "second-key"


class LiveServer:
    def __init__(self, port, api_key, stop_server):
        self.stop_server = stop_server
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http_client = httpx.Client(
            base_url=self.url, timeout=60, trust_env=False, headers=build_auth_headers(api_key) if api_key else {}
        )

    def fetch_metrics(self):
        return parse_metrics(self.http_client.get("/metrics").text)

    def wait_until(self, condition):
        asyncio.run(wait_until(condition))

    def send_raw_request(self, path, body_ratio=1.0, **request_options):
        """Return a connection on which a POST's headers and `body_ratio` of its body have been sent."""
        request = self.http_client.build_request("POST", path, **request_options)
        head = b"".join(name + b": " + value + b"\r\n" for name, value in request.headers.raw)
        body = request.read()
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(f"POST {path} HTTP/1.1\r\n".encode() + head + b"\r\n" + body[: int(body_ratio * len(body))])
        return connection


@contextmanager
def start_live_server(model, **settings):
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as data_directory:
        server = ApiServer(model, ServerSettings.from_options({"data_dir": data_directory} | settings))
        live_server = LiveServer(listener.getsockname()[1], settings.get("api_key", [None])[0], server.request_shutdown)
        thread = threading.Thread(target=asyncio.run, args=(server.serve_requests(listener),))
        thread.start()
        try:
            with live_server.http_client:
                live_server.wait_until(lambda: live_server.http_client.get("/ready").is_success)
                yield live_server
        finally:
            server.request_shutdown()
            thread.join()


def build_auth_headers(api_key):
    return {"Authorization": f"Bearer {api_key}"}


def build_data_url(data, media_type="application/pdf"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def build_image_part(data):
    return {"type": "image_url", "image_url": {"url": build_data_url(data, "image/png")}}


def build_file_part(data):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": build_data_url(data)}}


def build_user_messages(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]
