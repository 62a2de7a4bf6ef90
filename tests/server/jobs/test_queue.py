"""The job queue and the stored format, on SQLite and PostgreSQL."""

import asyncio
import io
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event, text, update

from longread.common.errors import LongreadError
from longread.common.result import Page, Usage
from longread.jobs.database import JobDatabase, StorageFullError
from longread.jobs.job import Job, JobOptions
from longread.jobs.password_cipher import PasswordCipher
from longread.jobs.queue import ClaimLostError, JobQueue, lock_claimed_job
from longread.jobs.schema import jobs_table, metadata
from longread.jobs.store import ORIGINAL_FILE_KEY, JobStore
from longread_backends.protocol.errors import BackendError
from tests.support.jobs import submit_job, wait_for_job_end
from tests.support.live_server import start_live_server
from tests.support.pdfs import build_pdf
from tests.support.programs import require_program
from tests.support.scripted_backend import ScriptedBackend, transcribe_text_lines, wait_until

JOB_OPTIONS = JobOptions("a.pdf", "json", None, "auto", True, False)
SUSPECT_PAGE = Page(1, 9, 9, "suspect", "Why")
LEASE_SECONDS = 30


def run_scenario(database_location, scenario):
    """Run `scenario(store, first_queue, second_queue)`. The queues stand for two front ends on one database."""
    with closing(JobDatabase(database_location)) as database:
        queues = [JobQueue(database, holder_id, LEASE_SECONDS, 99) for holder_id in ("first", "second")]
        return asyncio.run(scenario(JobStore(database, 99), *queues))


async def add_job(store, owner="", content=b"a"):
    """Queue a two-page job with a password and a file of `content`, and return its id."""
    row = await store.add_job(owner, JOB_OPTIONS, "encrypted", 2, io.BytesIO(content), len(content))
    return row.id


async def claim_any_job(queue, model_name="model"):
    return await queue.claim_job(model_name, include_suspect_jobs=True)


async def expire_leases_and_backoffs(database):
    await database.execute_statement(update(jobs_table).values(until=0))


def test_concurrent_migrations_match_schema_and_newer_format_is_rejected(database_location):
    def list_schema_differences(connection):
        context = MigrationContext.configure(connection, opts={"version_table": "longread_version"})
        return compare_metadata(context, metadata)

    async def check_schema_and_raise_version(store, queue, _):
        assert await queue.database.run_transaction(list_schema_differences) == []
        await queue.database.execute_statement(text("UPDATE longread_version SET version_num = '999'"))

    command = [
        sys.executable,
        "-c",
        f"from pathlib import *; from longread.jobs.database import JobDatabase; JobDatabase({database_location!r})",
    ]
    with ThreadPoolExecutor() as executor:
        assert [*executor.map(subprocess.call, [command] * 2)] == [0, 0]
    run_scenario(database_location, check_schema_and_raise_version)
    with pytest.raises(LongreadError, match="newer Longread"):
        JobDatabase(database_location)


def test_each_job_is_claimed_once_and_owners_are_served_round_robin(database_location):
    async def run_steps(store, first_queue, second_queue):
        job_ids = [await add_job(store, owner) for owner in "aaaabb"]
        assert [(await claim_any_job(first_queue)).owner for _ in range(4)] == [*"abab"]
        job_ids += [await add_job(store) for _ in range(20)]
        claims = await asyncio.gather(*(claim_any_job(queue) for queue in (first_queue, second_queue) * 15))
        assert sorted(claim.id for claim in claims if claim) == sorted(job_ids[2:4] + job_ids[6:])

    run_scenario(database_location, run_steps)


def test_writes_under_lost_claim_are_rejected(database_location):
    async def run_steps(store, first_queue, second_queue):
        content = bytes(range(256)) * 20_000  # more than one chunk
        job_id = await add_job(store, content=content)
        first_claim = await claim_any_job(first_queue)
        for _ in range(2):  # The repeated save must not be counted.
            await first_queue.save_page(first_claim, SUSPECT_PAGE, b"{}", Usage(1))
        await second_queue.recover_orphaned_jobs([])
        assert await claim_any_job(second_queue) is None
        assert await first_queue.renew_leases([job_id]) == {job_id}

        await expire_leases_and_backoffs(first_queue.database)
        await second_queue.recover_orphaned_jobs([])
        second_claim = await claim_any_job(second_queue)
        with pytest.raises(ClaimLostError):
            await first_queue.save_page(first_claim, Page(2, 9, 9, "ok"), b"{}", Usage())
        with pytest.raises(ClaimLostError):
            await store.put_file(job_id, ORIGINAL_FILE_KEY, io.BytesIO(b"late"), partial(lock_claimed_job, first_claim))
        await first_queue.finish_job(first_claim, Usage(), None)
        job = Job.from_row(await store.get_job_row("", job_id))
        assert (job.status, job.pages_done, job.pages_suspect) == ("running", 1, 1)
        assert await first_queue.renew_leases([job_id]) == set()
        assert await second_queue.get_finished_page_numbers(second_claim) == {1}
        copied_file = io.BytesIO()
        assert await store.copy_file(job_id, ORIGINAL_FILE_KEY, copied_file) is True
        assert copied_file.getvalue() == content

        await second_queue.release_leases()
        other_model_claim = await claim_any_job(first_queue, "another model")
        assert await first_queue.get_finished_page_numbers(other_model_claim) == set()

    run_scenario(database_location, run_steps)


def test_repeated_holder_crashes_increase_backoff_and_then_fail_job(database_location):
    async def run_steps(store, first_queue, second_queue):
        job_id = await add_job(store)
        backoffs_in_leases = []
        while await claim_any_job(first_queue):
            await second_queue.recover_orphaned_jobs([first_queue.holder_id])
            row = await store.get_job_row("", job_id)
            backoffs_in_leases.append(round(max(0, row.until - time.time()) / LEASE_SECONDS))
            await expire_leases_and_backoffs(first_queue.database)
            if len(backoffs_in_leases) >= 2:
                assert not await first_queue.claim_job("model", include_suspect_jobs=False)
        row = await store.get_job_row("", job_id)
        assert backoffs_in_leases[:4] == [0, 0, 1, 2]
        assert len(backoffs_in_leases) == 5
        assert (row.status, row.password) == ("failed", None)

    run_scenario(database_location, run_steps)


@require_program("initdb")
def test_stalled_transaction_does_not_block_recovery_of_other_jobs(postgres):
    async def run_steps(store, first_queue, second_queue):
        await add_job(store)
        second_job_id = await add_job(store)
        stalled_claim = await claim_any_job(first_queue)
        await claim_any_job(first_queue)
        await expire_leases_and_backoffs(first_queue.database)
        lock_acquired = threading.Event()
        commit_allowed = threading.Event()

        def lock_job_and_stall(connection):
            lock_claimed_job(stalled_claim, connection)
            lock_acquired.set()
            commit_allowed.wait(30)

        stalled_transaction = asyncio.create_task(first_queue.database.run_transaction(lock_job_and_stall))
        await wait_until(lock_acquired.is_set)
        await second_queue.recover_orphaned_jobs([])
        assert (await claim_any_job(second_queue)).id == second_job_id
        commit_allowed.set()
        await stalled_transaction

    run_scenario(postgres.create_database(), run_steps)


def test_job_moves_to_another_front_end_when_engine_stays_down(granite_processor, tmp_path):
    async def crash_engine(request):
        failing_backend.is_loaded = False
        raise BackendError("The engine died.")

    failing_backend = ScriptedBackend(granite_processor, crash_engine)
    settings = {"data_dir": str(tmp_path), "lease_seconds": 2}
    with start_live_server(failing_backend.model, **settings) as failing_server:
        job = submit_job(failing_server.http_client, build_pdf("Only"))
        failing_server.wait_until(lambda: failing_backend.call_count)
        with start_live_server(ScriptedBackend(granite_processor, transcribe_text_lines).model, **settings):
            job = wait_for_job_end(failing_server.http_client, job)
    assert (job["status"], job["pages_failed"]) == ("done", 0)


def test_full_database_rejects_job_and_leaves_no_partial_job(tmp_path):
    def limit_database_size(connection, *_):
        connection.execute("PRAGMA max_page_count=100")

    async def run_steps(store, queue, _):
        event.listen(queue.database._engine, "checkout", limit_database_size)
        with pytest.raises(StorageFullError):
            await add_job(store, content=bytes(2**20))
        await store.delete_expired_jobs()
        job_id = await add_job(store)
        assert await queue.database.fetch_rows(text("SELECT id FROM longread_jobs")) == [(job_id,)]

    run_scenario(tmp_path / "jobs.sqlite", run_steps)


def test_password_decrypts_only_with_its_secret():
    encrypted_password = PasswordCipher("one secret").encrypt_password("é")
    assert PasswordCipher("one secret").decrypt_password(encrypted_password) == "é"
    for failing_call in (
        lambda: PasswordCipher("another").decrypt_password(encrypted_password),
        lambda: PasswordCipher(None).decrypt_password(encrypted_password),
        lambda: PasswordCipher(None).encrypt_password("a"),
    ):
        with pytest.raises(LongreadError, match=r"(?i)secret"):
            failing_call()


def test_partly_finished_job_in_format_1_database_is_resumed(granite_processor, tmp_path):
    (tmp_path / "jobs").mkdir()
    with closing(sqlite3.connect(tmp_path / "jobs/jobs.sqlite")) as connection:
        connection.executescript(Path(__file__).with_name("format-1.sql").read_text())
    backend = ScriptedBackend(granite_processor, transcribe_text_lines)
    with start_live_server(backend.model, data_dir=str(tmp_path), secret="the first format's secret") as server:
        (job,) = server.http_client.get("/jobs").json()["data"]
        job = wait_for_job_end(server.http_client, job)
        response = server.http_client.get(f"/jobs/{job['id']}/result")
    assert (response.text, backend.call_count) == ("First\n\nSecond\n", 1)
