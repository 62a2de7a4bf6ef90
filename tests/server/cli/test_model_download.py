"""The real hub library, against a mock hub whose weights download never finishes."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import SAMPLE_PDF_PATH
from tests.support.scripted_backend import wait_until


@pytest.fixture
def environment(tiny_granite_checkpoint, tmp_path):
    test_finished = threading.Event()

    class MockHubHandler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = tiny_granite_checkpoint.directory / self.path.rpartition("/")[2]
            status, code = (200, "") if file.exists() else (404, "EntryNotFound")
            if "gated" in self.path:
                status, code = 401, "GatedRepo"
            if "unavailable-index" in self.path and file.name == "model.safetensors.index.json":
                status, code = 503, ""
            if "unavailable-index" in self.path and file.name == "model.safetensors":
                status, code = 404, "EntryNotFound"
            self.send_response(status)
            self.send_header("Content-Length", file.stat().st_size if status == 200 else 0)
            for name, value in {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "ETag": file.stem}.items():
                self.send_header(name, value)
            self.end_headers()
            return file if status == 200 else None

        def do_GET(self):
            if (file := self.do_HEAD()) and file.suffix == ".safetensors":
                test_finished.wait()
            elif file:
                self.wfile.write(file.read_bytes())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as hub:
        threading.Thread(target=hub.serve_forever).start()
        hub_variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "127.0.0.1",
        }
        yield {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | hub_variables
        test_finished.set()
        hub.shutdown()


@pytest.mark.parametrize(
    ("command", "signal_number"),
    [
        (["serve", "--port=0"], signal.SIGTERM),
        (["ocr", SAMPLE_PDF_PATH], signal.SIGTERM),
        (["ocr", SAMPLE_PDF_PATH], signal.SIGINT),
    ],
)
def test_signal_aborts_the_download_and_deletes_the_partial_file(environment, tmp_path, command, signal_number):
    program = [sys.executable, "-m", "longread", *command, "--model=someone/model"]
    with subprocess.Popen(program, env=environment, stderr=subprocess.PIPE, text=True) as process:
        asyncio.run(wait_until(lambda: [*tmp_path.rglob("model*.incomplete")]))
        process.send_signal(signal_number)
        _, log = process.communicate(timeout=30)
    assert (process.returncode, [*tmp_path.rglob("*.incomplete")], "Traceback" in log) == (
        128 + signal_number,
        [],
        False,
    )


def test_gated_model_error_names_hf_token(environment):
    program = [sys.executable, "-m", "longread", "check", "--model=someone/gated"]
    assert "HF_TOKEN" in subprocess.run(program, env=environment, capture_output=True, text=True).stderr


def test_transient_failure_on_the_index_is_not_reported_as_missing_weights(environment):
    program = [sys.executable, "-m", "longread", "check", "--model=someone/unavailable-index"]
    message = subprocess.run(program, env=environment, capture_output=True, text=True).stderr.splitlines()[-1]
    assert "model.safetensors.index.json could not be downloaded" in message
    assert ("503" in message, "has no" in message) == (True, False)
