"""Run `longread serve` and Prometheus as subprocesses on the loopback interface."""

import json
import os
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from bench import REPOSITORY_ROOT
from longread_backends.sglang.port import reserve_port

SERVE_COMMAND = (sys.executable, "-m", "longread", "serve")
# With a tiny model, more OpenMP threads would only add synchronization overhead.
SINGLE_THREAD_SERVE_COMMAND = ("env", "OMP_NUM_THREADS=1", *SERVE_COMMAND)
ALERT_RULES_PATH = REPOSITORY_ROOT / "docker" / "prometheus" / "alerts.yml"
DASHBOARD_PATH = REPOSITORY_ROOT / "docker" / "grafana" / "dashboards" / "longread.json"


class ServerSubprocess:
    """A server process and an HTTP client for it. `run_directory` holds its log, data and temporary files."""

    def __init__(self, process, port, run_directory):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"
        self.run_directory = run_directory
        self.scratch_directory = run_directory / "t"  # The process's TMPDIR.
        self.http_client = httpx.Client(base_url=self.url, timeout=600, trust_env=False)

    def read_log(self):
        """Return the process's stdout and stderr so far."""
        return (self.run_directory / "log").read_text()

    def wait_until_ready(self, readiness_path):
        """Poll `readiness_path` until it succeeds, and return self. Raise RuntimeError if the process exits first."""
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                if self.http_client.get(readiness_path).is_success:
                    return self
            time.sleep(0.1)
        raise RuntimeError(self.read_log())


@contextmanager
def _start_server(build_command, readiness_path, extra_environment):
    """Run `build_command(port, run_directory)`, yield its `ServerSubprocess` once it is ready, and kill it on exit."""
    with (
        reserve_port() as port,
        tempfile.TemporaryDirectory() as directory_name,
        Path(directory_name, "log").open("w") as log_file,
    ):
        run_directory = Path(directory_name)
        (run_directory / "t").mkdir()
        directory_variables = {"TMPDIR": str(run_directory / "t"), "LONGREAD_DATA_DIR": str(run_directory / "data")}
        environment = os.environ | directory_variables | extra_environment
        command = build_command(port, run_directory)
        with psutil.Popen(command, stdout=log_file, stderr=log_file, env=environment, cwd=REPOSITORY_ROOT) as process:
            server = ServerSubprocess(process, port, run_directory)
            try:
                with server.http_client:
                    yield server.wait_until_ready(readiness_path)
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def start_longread_server(*cli_args, program=SERVE_COMMAND, **settings):
    """Return a context manager for a ready `ServerSubprocess`. `settings` are passed as LONGREAD_* variables."""
    environment = {f"LONGREAD_{name.upper()}": str(value) for name, value in settings.items()}
    return _start_server(lambda port, _: [*program, f"--port={port}", *map(str, cli_args)], "/ready", environment)


def start_prometheus(target_url, api_key="unused"):
    """Return a context manager for Prometheus with the config in `docker/`, scraping `target_url` every second."""

    def build_command(port, run_directory):
        config = yaml.safe_load((ALERT_RULES_PATH.parent / "prometheus.yml").read_text())
        config |= {"global": dict.fromkeys(config["global"], "1s"), "rule_files": [str(ALERT_RULES_PATH)]}
        (scrape_config,) = config["scrape_configs"]
        scrape_config |= {
            "authorization": {"credentials": api_key},
            "static_configs": [{"targets": [target_url.partition("//")[2]]}],
        }
        config_path = run_directory / "prometheus.yml"
        config_path.write_text(yaml.safe_dump(config))
        return [
            "prometheus",
            f"--config.file={config_path}",
            f"--storage.tsdb.path={run_directory / 'data'}",
            f"--web.listen-address=127.0.0.1:{port}",
        ]

    return _start_server(build_command, "/-/ready", {})


def load_dashboard_panels():
    return json.loads(DASHBOARD_PATH.read_text())["panels"]


def parse_metrics(text):
    """Parse a Prometheus scrape into {"NAME LABEL_VALUE ...": value}, with the `longread_` prefix removed."""
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {
        " ".join([sample.name.removeprefix("longread_"), *sample.labels.values()]): sample.value for sample in samples
    }


def list_render_workers(server):
    """Return the `psutil.Process` of each render worker of `server`."""
    workers = []
    for child in server.process.children():
        with suppress(psutil.Error):
            if "longread.workers.process" in child.cmdline():
                workers.append(child)
    return workers
