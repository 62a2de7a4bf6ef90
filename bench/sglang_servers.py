"""Run SGLang servers and routers as subprocesses on the loopback interface, from SGLang's own `.venv-sglang`."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx

from bench import REPOSITORY_ROOT
from longread_backends.sglang.client import SglangBackend
from longread_backends.sglang.generate_stream import SglangAddress
from longread_backends.sglang.port import reserve_port
from longread_backends.sglang.remote import RemoteSglangServer

SGLANG_BIN_DIRECTORY = REPOSITORY_ROOT / ".venv-sglang" / "bin"
STOCK_SGLANG_MODULE = "bench.stock_sglang"
ROUTER_MODULE = "sglang_router.launch_router"


class SglangSubprocess:
    """An SGLang server or router in its own process group, and an HTTP client for it."""

    def __init__(self, process, port, log_path):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self.http_client = httpx.Client(base_url=self.url, timeout=None, trust_env=False)
        self._log_path = log_path

    def read_log(self):
        """Return the process's stdout and stderr so far."""
        return self._log_path.read_text()

    def wait_until_ready(self):
        """Poll /health_generate until it succeeds, and return self. Raise RuntimeError if the process exits first."""
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                if self.http_client.get("/health_generate").is_success:
                    return self
            time.sleep(0.2)
        raise RuntimeError(self.read_log())

    def kill_process_group(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextmanager
def start_sglang_process(module, *arguments, **environment):
    """Run `python -m module` on a free port, yield its `SglangSubprocess`, and kill it on exit.

    It does not wait for readiness, so that several processes can start in parallel.
    """
    with reserve_port() as port, tempfile.TemporaryDirectory() as run_directory:
        log_path = Path(run_directory, "log")
        address_args = "--host=127.0.0.1", f"--port={port}"
        command = [SGLANG_BIN_DIRECTORY / "python", "-m", module, *address_args, *map(str, arguments)]
        environment |= {"SGLANG_USE_CPU_ENGINE": "1", "TMPDIR": run_directory}
        environment |= {"GLOO_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "0"}
        popen_options = {"env": os.environ | environment, "cwd": REPOSITORY_ROOT, "start_new_session": True}
        with log_path.open("w") as log_file:
            process = subprocess.Popen(command, stdout=log_file, stderr=log_file, **popen_options)
            server = SglangSubprocess(process, port, log_path)
            try:
                with server.http_client:
                    yield server
            finally:
                server.kill_process_group()


@contextmanager
def start_router(*workers):
    """Yield a round-robin SGLang router for the servers `workers`, once it reports all of them healthy."""
    worker_urls = [worker.url for worker in workers]
    router_args = "--policy=round_robin", "--prometheus-host=127.0.0.1", "--worker-urls", *worker_urls
    with (
        reserve_port() as metrics_port,
        start_sglang_process(ROUTER_MODULE, f"--prometheus-port={metrics_port}", *router_args) as router,
    ):
        while _count_healthy_workers(router.wait_until_ready()) < len(workers):
            time.sleep(0.1)
        yield router


def _count_healthy_workers(router):
    return sum(worker["is_healthy"] for worker in router.http_client.get("/workers").json()["workers"])


@asynccontextmanager
async def connect_backend(server, checkpoint, window):
    """Yield a started `SglangBackend` that is a client of the `SglangSubprocess` `server`."""
    remote_server = RemoteSglangServer(SglangAddress(server.url, None))
    async with aclosing(SglangBackend(remote_server, checkpoint, window)) as backend:
        await backend.start()
        yield backend
