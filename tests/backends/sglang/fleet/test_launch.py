"""Startup of an SGLang worker whose port is already in use."""

import select
import socket

import pytest

from bench.sglang_servers import start_sglang_process
from tests.support.fleet import needs_sglang

pytestmark = needs_sglang


@pytest.mark.slow
@pytest.mark.parametrize("is_listening", [True, False])
def test_worker_exits_without_connecting_when_its_port_is_in_use(tiny_unlimited_checkpoint, is_listening):
    args = f"--model-path={tiny_unlimited_checkpoint.directory}", "--attention-backend=rswa", "--max-total-tokens=2000"
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        if is_listening:
            bound_socket.listen()
        port = bound_socket.getsockname()[1]
        with start_sglang_process("sglang.launch_server", *args, "--api-key=k", f"--port={port}") as worker:
            assert worker.process.wait(150) != 0
            assert "address already in use" in worker.read_log()
            assert "ready to roll" not in worker.read_log()
        assert not (is_listening and select.select([bound_socket], [], [], 0)[0])
