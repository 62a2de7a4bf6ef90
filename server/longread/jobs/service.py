"""The job service of one front end: it accepts jobs, runs those that it claims, and deletes expired ones."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing, suppress
from typing import IO, NamedTuple

from longread.common.settings import ServerSettings
from longread.documents.page_range import PageRange
from longread.jobs.data_directory import JobDataDirectory
from longread.jobs.database import DatabaseRow, JobDatabase, StorageError
from longread.jobs.file_cache import JobFileCache
from longread.jobs.job import Job, JobOptions
from longread.jobs.password_cipher import PasswordCipher
from longread.jobs.queue import MIN_SUSPECT_CRASH_COUNT, JobQueue
from longread.jobs.results import JobResultExporter
from longread.jobs.runner import JobRunner
from longread.jobs.store import JobStore
from longread.pipeline.page_grouping import parse_pages_per_pass
from longread.reader.async_reader import AsyncReader
from longread.scheduling.document_limiter import DocumentLimiter
from longread.scheduling.page_quota import PageQuota
from longread_backends.paths import expand_user_path

logger = logging.getLogger(__name__)

_CLAIM_POLL_INTERVAL_SECONDS = 0.5
_EXPIRY_INTERVAL_SECONDS = 1.0
_MIN_RENEWALS_PER_LEASE = 4
_MAX_RENEWAL_INTERVAL_SECONDS = 2


class _RunningJob(NamedTuple):
    """A claimed job's runner, and the task that executes it."""

    runner: JobRunner
    task: asyncio.Task[None]


class JobService:
    """Accepts and runs jobs. It owns the data directory and the database connections until `close` is called."""

    def __init__(self, reader: AsyncReader, settings: ServerSettings) -> None:
        with ExitStack() as stack:
            data_path = expand_user_path(settings.data_dir).absolute()
            self._data_directory = stack.enter_context(closing(JobDataDirectory(data_path)))
            database_url = settings.database and settings.database.get_secret_value()
            database = stack.enter_context(closing(JobDatabase(database_url or self._data_directory.database_path)))
            self.close = stack.pop_all().close
        self._reader = reader
        self._page_quota = PageQuota(max_pages_per_request=settings.max_pages)
        # Other front ends of a shared database could not decrypt with this data directory's secret.
        default_secret = None if database_url else self._data_directory.secret
        secret = settings.secret.get_secret_value() if settings.secret else default_secret
        self._password_cipher = PasswordCipher(secret)
        instance_directory = self._data_directory.instance_directory
        retention_seconds = round(settings.keep_jobs_hours * 3600)
        self._job_queue = JobQueue(database, instance_directory.name, settings.lease_seconds, retention_seconds)
        self.job_store = JobStore(database, settings.max_stored_mb)
        file_cache = JobFileCache(self.job_store, instance_directory)
        self.result_exporter = JobResultExporter(self.job_store, file_cache, reader)
        self._running_jobs: dict[str, _RunningJob] = {}  # by job id
        self._job_submitted = asyncio.Event()
        self.has_stopped = False

    async def submit_job(self, owner: str, file: IO[bytes], job_options: JobOptions, password: str | None) -> Job:
        """Validate `file` and `job_options`, and queue a job for `owner`. The job is durable once this returns.

        Raise a `LongreadError` if an option is invalid, the file cannot be opened, or a limit would be exceeded.
        """
        page_range = PageRange.from_selection(job_options.pages)
        parse_pages_per_pass(job_options.pages_per_pass)  # Called only to validate the option.
        encrypted_password = self._password_cipher.encrypt_password(password) if password else None
        async with self._reader.open_input_document(file, password) as input_document:
            file_size_bytes = input_document.path.stat().st_size
            self._data_directory.check_free_space(file_size_bytes)
            document_page_count = await self._reader.worker_pool.count_pages(input_document)
            page_count = len(page_range.resolve_page_numbers(document_page_count))
            self._page_quota.check_capacity(page_count)
        file.seek(0)
        row = await self.job_store.add_job(owner, job_options, encrypted_password, page_count, file, file_size_bytes)
        self._job_submitted.set()
        return Job.from_row(row)

    async def cancel_job(self, job_id: str) -> None:
        """Cancel the job `job_id`. Another front end that runs it stops at its next lease renewal or page save."""
        await self._job_queue.cancel_job(job_id)
        if job_id in self._running_jobs:
            self._running_jobs[job_id].task.cancel()

    async def process_jobs(self, model_name: str) -> None:
        """Run jobs, renew their leases and delete expired jobs until cancelled, then requeue the running jobs.

        `model_name` is recorded in each claimed job.
        """
        renewal_interval_seconds = min(
            _MAX_RENEWAL_INTERVAL_SECONDS, self._job_queue.lease_seconds / _MIN_RENEWALS_PER_LEASE
        )
        try:
            async with asyncio.TaskGroup() as task_group:
                task_group.create_task(_run_periodically(renewal_interval_seconds, self._maintain_leases))
                task_group.create_task(_run_periodically(_EXPIRY_INTERVAL_SECONDS, self.job_store.delete_expired_jobs))
                await self._dispatch_jobs(model_name, task_group)
        finally:
            self.has_stopped = True
            with suppress(StorageError):  # Leases that cannot be released expire instead.
                await self._job_queue.release_leases()

    async def _dispatch_jobs(self, model_name: str, task_group: asyncio.TaskGroup) -> None:
        """Claim a job and start it in `task_group` whenever a document slot is free. Run until cancelled."""
        document_limiter = DocumentLimiter()
        while True:
            release_slot = await document_limiter.acquire_slot()
            while (claim := await self._try_claim_job(model_name)) is None:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CLAIM_POLL_INTERVAL_SECONDS):
                        await self._job_submitted.wait()
            self._start_job(claim, release_slot, task_group)

    async def _try_claim_job(self, model_name: str) -> DatabaseRow | None:
        """Claim the next job, or return None if none is eligible, the engine is not ready or the database fails.

        At most one job that is suspected of crashing the server runs at a time, so that a further crash is not
        counted against the other suspects.
        """
        self._job_submitted.clear()
        include_suspect_jobs = all(
            running_job.runner.crash_count < MIN_SUSPECT_CRASH_COUNT for running_job in self._running_jobs.values()
        )
        with suppress(StorageError):  # The periodic `_maintain_leases` call logs database failures.
            if self._reader.is_ready:
                return await self._job_queue.claim_job(model_name, include_suspect_jobs=include_suspect_jobs)
        return None

    def _start_job(self, claim: DatabaseRow, release_slot: Callable[[], None], task_group: asyncio.TaskGroup) -> None:
        """Run the job of `claim` in `task_group`, and call `release_slot` no later than when its task ends."""

        def unregister_job(task: asyncio.Task[None]) -> None:
            release_slot()
            if self._running_jobs.get(claim.id) == _RunningJob(runner, task):
                del self._running_jobs[claim.id]

        if claim.id in self._running_jobs:  # The job is still running here under an expired lease.
            self._running_jobs[claim.id].task.cancel()
        runner = JobRunner(claim, self._job_queue, self.result_exporter, self._password_cipher)
        task = task_group.create_task(runner.run_job(release_slot))
        self._running_jobs[claim.id] = _RunningJob(runner, task)
        task.add_done_callback(unregister_job)

    async def _maintain_leases(self) -> None:
        """Renew leases, cancel the jobs whose lease is lost, recover orphaned jobs, and update the job gauges."""
        running_jobs = {**self._running_jobs}  # A snapshot, because jobs start and end during the renewal.
        if running_jobs:
            renewed_job_ids = await self._job_queue.renew_leases([*running_jobs])
            for job_id in running_jobs.keys() - renewed_job_ids:
                running_jobs[job_id].task.cancel()
        await self._job_queue.recover_orphaned_jobs(self._data_directory.dead_holder_ids)
        for status, job_count in (await self._job_queue.count_unfinished_jobs()).items():
            self._reader.metrics.unfinished_jobs.labels(status).set(job_count)


async def _run_periodically(interval_seconds: float, operation: Callable[[], Awaitable[None]]) -> None:
    """Await `operation` until cancelled, sleeping `interval_seconds` between calls.

    A `StorageError` does not end the loop, and only the first of consecutive ones is logged.
    """
    last_call_succeeded = True
    while True:
        try:
            await operation()
            last_call_succeeded = True
        except StorageError as error:
            if last_call_succeeded:
                logger.error("%s", error)
            last_call_succeeded = False
        await asyncio.sleep(interval_seconds)
