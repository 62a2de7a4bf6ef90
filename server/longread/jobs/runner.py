"""Run one claimed job: process its unfinished pages, save each one, and record the final status."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from tenacity import (
    AsyncRetrying,
    RetryCallState,
    retry,
    retry_if_exception_type,
    retry_if_result,
    stop_after_attempt,
    wait_exponential,
)

from longread.common.errors import DiskError, LongreadError
from longread.common.result import Page, Usage
from longread.exporters.json import to_json
from longread.jobs.database import DatabaseRow, StorageError
from longread.jobs.job import Job, JobErrorInfo, decode_job_options
from longread.jobs.password_cipher import PasswordCipher
from longread.jobs.queue import ClaimLostError, JobQueue, lock_claimed_job
from longread.jobs.results import JobResultExporter
from longread.jobs.store import ORIGINAL_FILE_KEY
from longread.scheduling.page_quota import PageQuota
from longread_backends.protocol.errors import format_redacted_traceback

logger = logging.getLogger(__name__)

_MAX_PAGE_ATTEMPTS = 3  # A failed page is retried, because the cause may be the engine and not the page.
_INITIAL_RETRY_DELAY_SECONDS = 0.5
_MAX_RETRY_DELAY_SECONDS = 15


class JobRunner:
    """Runs a job for the duration of one `claim`, the row that `JobQueue.claim_job` returned.

    `crash_count` is the number of holders that have died since a page of the job was last saved.
    """

    def __init__(
        self,
        claim: DatabaseRow,
        job_queue: JobQueue,
        result_exporter: JobResultExporter,
        password_cipher: PasswordCipher,
    ) -> None:
        self._claim = claim
        self._job_queue = job_queue
        self._result_exporter = result_exporter
        self._password_cipher = password_cipher
        self._job = Job.from_row(claim)
        self._job_options = decode_job_options(claim)
        self._reader = result_exporter.reader
        self._usage = self._job.usage
        self.crash_count = claim.strikes

    async def run_job(self, release_slot: Callable[[], None]) -> None:
        """Process the job and mark it done or failed. Return without marking it if the claim is lost.

        `release_slot` is called when every page group of an attempt has a request permit, so it must be idempotent.
        """
        try:
            error_info = await self._process_job(release_slot)
            await _retry_with_backoff(lambda: self._job_queue.finish_job(self._claim, self._usage, error_info))
        except ClaimLostError:
            return
        logger.info("Job %s %s", self._job.id, f"failed: {error_info.type}" if error_info else "is done")

    async def _process_job(self, release_slot: Callable[[], None]) -> JobErrorInfo | None:
        """Save all unfinished pages, and return None or the error that fails the job. `ClaimLostError` propagates."""
        try:
            password = self._claim.password and self._password_cipher.decrypt_password(self._claim.password)
            await self._process_pages_with_retries(password, release_slot)
            if password and self._job_options.format in ("pdf", "html"):
                await _retry_with_backoff(partial(self._store_export, password))
        except ClaimLostError:
            raise
        except LongreadError as error:
            return JobErrorInfo(error.kind, str(error))
        except Exception as error:
            logger.error("Job %s failed\n%s", self._job.id, format_redacted_traceback(error))
            return JobErrorInfo(LongreadError.kind, "The server failed; its log has the cause.")
        return None

    async def _process_pages_with_retries(self, password: str | None, release_slot: Callable[[], None]) -> None:
        """Process the unfinished pages until all are saved, giving a failing page `_MAX_PAGE_ATTEMPTS` attempts."""
        async for attempt in AsyncRetrying(
            retry=retry_if_result(lambda are_all_pages_saved: not are_all_pages_saved),
            stop=stop_after_attempt(_MAX_PAGE_ATTEMPTS),
        ):
            is_last_attempt = attempt.retry_state.attempt_number == _MAX_PAGE_ATTEMPTS
            process_pages = partial(self._process_pages, password, release_slot, is_last_attempt=is_last_attempt)
            # There is no `with attempt:`, because only the result is retried and exceptions propagate.
            attempt.retry_state.set_result(await _retry_with_backoff(process_pages))

    async def _process_pages(
        self, password: str | None, release_slot: Callable[[], None], *, is_last_attempt: bool
    ) -> bool:
        """Run the unfinished pages through the pipeline and save them. Return whether every page is now saved.

        A failed page is saved only if `is_last_attempt`. Raise `ClaimLostError` if the engine is not ready within
        `lease_seconds`: the lease then expires, and a front end with a working engine can claim the job.
        """
        try:
            await asyncio.wait_for(self._reader.wait_until_ready(), self._job_queue.lease_seconds)
        except TimeoutError:
            raise ClaimLostError from None
        previous_usage = self._usage
        are_all_pages_saved = True
        finished_page_numbers = await self._job_queue.get_finished_page_numbers(self._claim)
        file_cache = self._result_exporter.file_cache
        async with (
            file_cache.acquire_file(self._job.id, ORIGINAL_FILE_KEY, delay_eviction=False) as path,
            self._reader.open_pipeline(
                path,
                password=password,
                owner=self._claim.owner,
                pages=self._job_options.pages,
                pages_per_pass=self._job_options.pages_per_pass,
                draft=self._job_options.draft,
                figures=self._job_options.figures,
                skip_page_numbers=finished_page_numbers,
                page_quota=PageQuota(),
            ) as pipeline,
        ):
            pipeline.launch_task.add_done_callback(lambda _: release_slot())
            async for page in pipeline.iter_pages_as_completed():
                if page.status == "failed" and not is_last_attempt:
                    are_all_pages_saved = False
                else:
                    await self._save_page(page, previous_usage.add_sequential_usage(pipeline.usage))
        self._usage = previous_usage.add_sequential_usage(pipeline.usage)
        return are_all_pages_saved

    async def _save_page(self, page: Page, usage: Usage) -> None:
        """Store `page` and the job's cumulative `usage`, retrying storage failures, and reset `crash_count`."""
        page_json = to_json(page).encode()
        await _retry_with_backoff(lambda: self._job_queue.save_page(self._claim, page, page_json, usage))
        self.crash_count = 0

    async def _store_export(self, password: str) -> None:
        """Export the document in the job's format, and store the export with the job.

        The export needs the original file, which cannot be opened once the job has ended and `password` is erased.
        """
        job = replace(self._job, usage=self._usage)
        output_format = self._job_options.format
        with await self._result_exporter.export_document(job, output_format, password) as exported_file:
            await self._result_exporter.job_store.put_file(
                job.id, output_format, exported_file, partial(lock_claimed_job, self._claim)
            )


def _log_storage_failure(retry_state: RetryCallState) -> None:
    """Log the exception of the failed attempt in `retry_state` as a warning."""
    assert retry_state.outcome is not None
    logger.warning("%s A job is waiting.", retry_state.outcome.exception())


@retry(
    retry=retry_if_exception_type((StorageError, DiskError)),
    wait=wait_exponential(multiplier=_INITIAL_RETRY_DELAY_SECONDS, max=_MAX_RETRY_DELAY_SECONDS),
    before_sleep=_log_storage_failure,
)
async def _retry_with_backoff[T](operation: Callable[[], Awaitable[T]]) -> T:
    """Return the result of `operation`, retrying `StorageError` and `DiskError` indefinitely with exponential backoff.

    A full disk or an unreachable database therefore delays a job and does not fail it.
    """
    return await operation()
