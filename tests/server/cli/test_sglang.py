"""`--backend sglang`, with the real model."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from difflib import SequenceMatcher

import httpx
import psutil
import pytest

import longread
from bench import servers
from bench.sglang_servers import SGLANG_BIN_DIRECTORY, start_router, start_sglang_process
from tests.support import GRANITE_MODEL_ID, SAMPLE_PDF_PATH, chats
from tests.support.fleet import needs_sglang
from tests.support.scripted_backend import wait_until

pytestmark = needs_sglang


@pytest.fixture(scope="module")
def embedded_result():
    return longread.read(SAMPLE_PDF_PATH, device="cpu")


def assert_pages_match(texts, embedded_result):
    """A near tie in bfloat16 may move a word."""
    for text, page in zip(texts, embedded_result.pages, strict=True):
        assert SequenceMatcher(None, text.split(), page.markdown.split(), autojunk=False).ratio() > 0.98


def filter_running(processes):
    return [process for process in processes if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]


@contextmanager
def start_sglang_backed_server(temp_directory, *options):
    command = [SGLANG_BIN_DIRECTORY / "longread", "serve", "--port=0", "--backend=sglang", "--device=cpu", *options]
    with psutil.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": str(temp_directory)}
    ) as server:
        try:
            port = next(line for line in server.stderr if "Listening on" in line).split()[-1]
            next(line for line in server.stderr if "in SGLang" in line)
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=400, trust_env=False) as client:
                asyncio.run(wait_until(lambda: client.get("/ready").is_success))
                yield server, client
        finally:
            with suppress(psutil.NoSuchProcess):
                server.kill()


def list_schedulers(server):
    return [child for child in server.children(recursive=True) if "sglang::scheduler" in " ".join(child.cmdline())]


def test_chat_and_metrics_are_as_on_the_embedded_engine(tiny_unlimited_checkpoint, tmp_path):
    options = "--backend=sglang", "--device=cpu", "--dtype=float32", "--sglang-args=--max-total-tokens 40000"
    with servers.start_longread_server(
        *options, program=(SGLANG_BIN_DIRECTORY / "longread", "serve"), model=tiny_unlimited_checkpoint.name
    ) as server:
        chats.assert_chat_matches_reference(server, tiny_unlimited_checkpoint, tmp_path)
        chats.assert_kv_is_reported_and_freed(server)
        children = server.process.children(recursive=True)
        server.process.terminate()
        assert (server.process.wait(30), [*server.scratch_directory.glob("longread*")]) == (0, [])
    asyncio.run(wait_until(lambda: not filter_running(children)))


@pytest.mark.slow
def test_server_survives_a_scheduler_crash_binds_loopback_and_leaves_no_process(embedded_result, tmp_path_factory):
    with start_sglang_backed_server(tmp_path_factory.mktemp("s")) as (server, client), ThreadPoolExecutor() as threads:
        first_children = server.children(recursive=True)
        sockets = [
            socket for child in first_children for socket in child.net_connections() if socket.status == "LISTEN"
        ]
        assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
        (scheduler,) = list_schedulers(server)
        idle_cpu_seconds = scheduler.cpu_times().user
        response = threads.submit(client.post, "/ocr", files={"file": SAMPLE_PDF_PATH.read_bytes()})
        asyncio.run(wait_until(lambda: scheduler.cpu_times().user > idle_cpu_seconds + 2))
        scheduler.kill()
        asyncio.run(wait_until(lambda: client.get("/ready").status_code == 503))
        document = response.result().json()
        assert [page["status"] for page in document["pages"]] == ["ok", "ok"]
        assert_pages_match([page["markdown"] for page in document["pages"]], embedded_result)
        assert document["usage"]["completion_tokens"] > 4 * document["usage"]["forward_passes"]
        assert not filter_running(first_children)
        second_children = server.children(recursive=True)
    asyncio.run(wait_until(lambda: not filter_running(second_children)))  # although the server was killed


def test_missing_sglang_is_reported():
    command = [sys.executable, "-m", "longread", "ocr", SAMPLE_PDF_PATH, "--backend=sglang"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, "SGLang is not installed" in run.stderr) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--tp-size 2", "does not support tp-size"),
        ("--context-length 4096", "context length, 8192"),
        ("--config x.yaml", "--config file"),
        ("--no-such-option", "unrecognized arguments: --no-such-option"),
    ],
)
def test_unsupported_sglang_option_is_reported(arguments, cause):
    command = [
        SGLANG_BIN_DIRECTORY / "longread",
        "ocr",
        SAMPLE_PDF_PATH,
        "--backend=sglang",
        f"--sglang-args={arguments}",
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, cause in run.stderr, "Traceback" in run.stderr) == (1, True, False)


@pytest.mark.slow
def test_data_parallel_workers_share_a_document_are_restarted_and_leave_nothing(embedded_result, tmp_path_factory):
    temp_directory = tmp_path_factory.mktemp("s")
    with start_sglang_backed_server(temp_directory, "--sglang-args", "--dp-size 2 --max-total-tokens 16384") as (
        server,
        client,
    ):
        workers, children = list_schedulers(server), server.children(recursive=True)
        idle_cpu_seconds = [worker.cpu_times().user for worker in workers]
        document = client.post("/ocr", files={"file": SAMPLE_PDF_PATH.read_bytes()}).json()
        assert_pages_match([page["markdown"] for page in document["pages"]], embedded_result)
        used_cpu_seconds = [
            worker.cpu_times().user - before for worker, before in zip(workers, idle_cpu_seconds, strict=True)
        ]
        assert (len(used_cpu_seconds), min(used_cpu_seconds) > 2) == (2, True)
        workers[1].kill()
        asyncio.run(wait_until(lambda: client.get("/ready").status_code == 503))
        second_document = client.post("/ocr", files={"file": SAMPLE_PDF_PATH.read_bytes()}).json()
        assert_pages_match([page["markdown"] for page in second_document["pages"]], embedded_result)
        children += server.children(recursive=True)
        server.terminate()
        server.wait(30)
    asyncio.run(wait_until(lambda: not filter_running(children)))
    assert not [*temp_directory.iterdir()]


@pytest.mark.slow
def test_real_pages_survive_the_loss_of_a_worker_behind_the_router(embedded_result):
    options = (
        "sglang.launch_server",
        f"--model-path={GRANITE_MODEL_ID}",
        "--attention-backend=rswa",
        "--admin-api-key=a-secret",
        "--max-total-tokens=20000",
    )
    with (
        start_sglang_process(*options, OMP_NUM_THREADS="1") as killed_worker,
        start_sglang_process(*options, OMP_NUM_THREADS="1") as surviving_worker,
        start_router(killed_worker.wait_until_ready(), surviving_worker.wait_until_ready()) as router,
    ):
        command = [
            sys.executable,
            "-m",
            "longread",
            "ocr",
            SAMPLE_PDF_PATH,
            "--format=json",
            "--no-draft",
            "--backend",
            router.url,
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
            for _ in range(3):  # SGLang logs every fortieth step
                logged_step_count = killed_worker.read_log().count("Decode batch")
                asyncio.run(
                    wait_until(
                        lambda logged_step_count=logged_step_count: (
                            killed_worker.read_log().count("Decode batch") > logged_step_count
                        )
                    )
                )
            killed_worker.kill_process_group()
            assert ("api_key" in surviving_worker.read_log(), "a-secret" in surviving_worker.read_log()) == (
                True,
                False,
            )
            result, log = run.communicate()
    assert (run.returncode, "broke off" in log) == (0, True)
    assert_pages_match([page["markdown"] for page in json.loads(result)["pages"]], embedded_result)
