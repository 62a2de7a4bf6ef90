"""Jobs survive when server processes are killed or suspended, and when the database crashes."""

import asyncio
import random
import signal
import time
from contextlib import ExitStack, suppress

import httpx
import pytest

from bench.servers import start_longread_server
from tests.support.jobs import submit_job, wait_for_job_end
from tests.support.paced_cli import CRASH_TRIGGER_TEXT, FixedLatencyCli
from tests.support.pdfs import build_pdf
from tests.support.programs import require_program
from tests.support.scripted_backend import wait_until

SECRET = "a secret of some length"

parametrize_kill_count = pytest.mark.parametrize("kill_count", [1, pytest.param(20, marks=pytest.mark.slow)])


class CrashRecoveryHarness:
    """Starts servers that share `settings` and one log of model requests, and tracks their jobs across kills."""

    def __init__(self, log_directory, *, seed, latency_seconds, **settings):
        self._cli = FixedLatencyCli(log_directory, latency_seconds)
        self._rng = random.Random(seed)
        self._settings = settings
        self.pdfs_by_job_id = {}
        # For the text of each page seen as finished: how often the model had been asked for that page by then.
        self._finished_page_request_counts = {}

    def start_server(self, **settings):
        return start_longread_server(program=(*self._cli.program, "serve"), **self._settings | settings)

    def submit_jobs(self, server):
        """Submit two short encrypted PDFs and a long one to `server`. Every page has a unique text."""
        for page_count in (1, 2, self._rng.randint(25, 40)):
            page_texts = [f"Job {len(self.pdfs_by_job_id)} page {page_index}" for page_index in range(page_count)]
            pdf = build_pdf(*page_texts, password="p")
            job = submit_job(server.http_client, pdf, password="p")
            self.pdfs_by_job_id[job["id"]] = pdf

    def submit_jobs_and_kill(self, server):
        """Submit jobs, kill `server` after a random delay, and return whether any job was unfinished."""
        self.submit_jobs(server)
        time.sleep(self._rng.uniform(0, 1))
        # `assert_jobs_recovered` needs at least one page that was finished before a kill.
        asyncio.run(wait_until(lambda: self._finished_page_request_counts or self._record_finished_pages(server)))
        jobs = server.http_client.get("/jobs").json()["data"]
        has_unfinished_jobs = any(job["status"] != "done" for job in jobs)
        self._record_finished_pages(server)
        server.process.kill()
        server.process.wait()
        return has_unfinished_jobs

    def _record_finished_pages(self, server):
        """Record the request count of each newly finished page, and return the counts of all finished pages."""
        for job_id in self.pdfs_by_job_id:
            pages = server.http_client.get(f"/jobs/{job_id}/result?partial=true").json()["pages"]
            requested_texts = self._cli.read_requested_pages()
            for page in pages:
                self._finished_page_request_counts.setdefault(page["markdown"], requested_texts.count(page["markdown"]))
        return self._finished_page_request_counts

    def wait_for_final_statuses(self, server):
        """Wait until every submitted job has ended, and return the set of their statuses."""
        return {wait_for_job_end(server.http_client, {"id": job_id})["status"] for job_id in self.pdfs_by_job_id}

    def assert_jobs_recovered(self, server):
        """Assert that all jobs succeed, no finished page is requested again, and each result equals that of /ocr."""
        assert self.wait_for_final_statuses(server) == {"done"}
        requested_texts = self._cli.read_requested_pages()
        expected_counts = self._finished_page_request_counts
        assert expected_counts
        assert {text: requested_texts.count(text) for text in expected_counts} == expected_counts
        for job_id, pdf in self.pdfs_by_job_id.items():
            expected_result = server.http_client.post("/ocr", files={"file": pdf}, data={"password": "p"}).json()
            job_result = server.http_client.get(f"/jobs/{job_id}/result").json()
            assert job_result | {"usage": 0} == expected_result | {"usage": 0}


@parametrize_kill_count
def test_restarted_server_resumes_jobs_without_reprocessing_pages(tmp_path, kill_count):
    harness = CrashRecoveryHarness(tmp_path, seed=kill_count, latency_seconds=0.05, data_dir=tmp_path / "data")
    remaining_kill_count = kill_count
    while remaining_kill_count:
        with harness.start_server() as server:
            if harness.submit_jobs_and_kill(server):
                remaining_kill_count -= 1
    with harness.start_server() as server:
        harness.assert_jobs_recovered(server)
        assert len([*tmp_path.glob("data/jobs/front-*")]) == 1


@parametrize_kill_count
@require_program("initdb")
def test_front_end_takes_over_jobs_of_killed_front_end(postgres, tmp_path, kill_count):
    harness = CrashRecoveryHarness(
        tmp_path,
        seed=kill_count,
        latency_seconds=0.05,
        database=postgres.create_database(),
        secret=SECRET,
        lease_seconds=3,
    )
    remaining_kill_count = kill_count
    with harness.start_server() as surviving_server:
        while remaining_kill_count:
            with harness.start_server() as server_to_kill:
                if harness.submit_jobs_and_kill(server_to_kill):
                    remaining_kill_count -= 1
        harness.assert_jobs_recovered(surviving_server)


@pytest.mark.slow
@require_program("initdb")
def test_jobs_survive_suspended_front_end_and_database_crash(postgres, tmp_path):
    harness = CrashRecoveryHarness(
        tmp_path, seed=0, latency_seconds=0.3, database=postgres.create_database(), secret=SECRET, lease_seconds=2
    )
    with ExitStack() as stack:
        suspended_server = stack.enter_context(harness.start_server())
        harness.submit_jobs(suspended_server)
        time.sleep(1)
        suspended_server.process.send_signal(signal.SIGSTOP)
        other_server = stack.enter_context(harness.start_server())
        time.sleep(3)
        suspended_server.process.send_signal(signal.SIGCONT)
        postgres.run_pg_ctl("stop")
        response = other_server.http_client.post("/jobs", files={"file": build_pdf("")})
        assert (response.status_code, response.json()["error"]["type"]) == (503, "storage_error")
        time.sleep(2)
        postgres.run_pg_ctl("start")
        harness.submit_jobs_and_kill(other_server)
        harness.assert_jobs_recovered(suspended_server)
        assert "Traceback" not in suspended_server.read_log()


@pytest.mark.slow
def test_job_that_crashes_server_fails_after_five_crashes_and_other_jobs_succeed(tmp_path):
    harness = CrashRecoveryHarness(tmp_path, seed=0, latency_seconds=0.2, data_dir=tmp_path / "data", lease_seconds=2)
    with harness.start_server() as server:
        harness.submit_jobs(server)
        crashing_job = submit_job(server.http_client, build_pdf(CRASH_TRIGGER_TEXT))
        server.process.wait(60)
    for crash_count in range(1, 9):  # noqa: B007
        with suppress(httpx.TransportError, RuntimeError), harness.start_server() as server:
            ended_job = wait_for_job_end(server.http_client, crashing_job)
            other_statuses = harness.wait_for_final_statuses(server)
            break
    assert crash_count == 5
    assert (ended_job["status"], ended_job["error"]["type"]) == ("failed", "crashed")
    assert other_statuses == {"done"}
