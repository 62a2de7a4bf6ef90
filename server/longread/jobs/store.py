"""Store, query and delete jobs, their pages and their files in the database."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import IO, Any

from sqlalchemy import ColumnElement, Connection, Table, delete, func, insert, select, update

from longread.common.errors import NotFoundError, TooLargeError
from longread.exporters.json import to_json
from longread.jobs.database import DatabaseRow, JobDatabase
from longread.jobs.job import UNFINISHED_STATUSES, JobOptions, JobStatus
from longread.jobs.schema import DATABASE_NOW, file_chunks_table, jobs_table, pages_table

ORIGINAL_FILE_KEY = "original"  # The key of the uploaded file. A stored export's key is its format name.
MAX_JOBS_PER_OWNER = 100_000
_HIDDEN_STATUS = "hidden"  # The job's file is being written or deleted, so its owner cannot see it.
_FILE_CHUNK_BYTES = 2**22  # One chunk is written per transaction, so that a large file does not block other writers.
_PAGES_PER_STATEMENT = 64
_UPLOAD_EXPIRY_SECONDS = 3600  # An upload that a crash interrupted is deleted after this time.


class JobStore:
    """Persists jobs, with a quota of `max_stored_mb` of uploaded files for each owner.

    Only the methods that take an `owner` check ownership, so call `get_job_row` before using a client's job id.
    """

    def __init__(self, database: JobDatabase, max_stored_mb: int) -> None:
        self._database = database
        self._max_stored_mb = max_stored_mb

    async def add_job(
        self,
        owner: str,
        job_options: JobOptions,
        encrypted_password: str | None,
        page_count: int,
        file: IO[bytes],
        file_size_bytes: int,
    ) -> DatabaseRow:
        """Store `file` with a new job for `owner`, queue the job, and return its row.

        The job is hidden until the whole file is stored, and expires at once if that fails. Raise `TooLargeError`
        if the job would exceed the quota of `owner`.
        """
        job_id = f"{time.time_ns():016x}{secrets.token_hex(8)}"
        column_values = {
            "id": job_id,
            "owner": owner,
            "order": to_json(job_options),
            "size": file_size_bytes,
            "pages_total": page_count,
        }
        try:
            await self._database.run_transaction(partial(self._insert_hidden_job, column_values))
            await self.put_file(job_id, ORIGINAL_FILE_KEY, file, None)
            return await self._database.run_transaction(partial(_enqueue_job, job_id, owner, encrypted_password))
        except BaseException:
            await self._database.execute_statement(
                update(jobs_table)
                .where(jobs_table.c.id == job_id, jobs_table.c.status == _HIDDEN_STATUS)
                .values(expires=0)
            )
            raise

    async def get_job_row(self, owner: str, job_id: str) -> DatabaseRow:
        """Return the row of the job `job_id`. Raise `NotFoundError` if `owner` has no such job or it has expired."""
        if not is_job_id(job_id):
            raise create_job_not_found_error()
        rows = await self._database.fetch_rows(_select_visible_jobs(owner).where(jobs_table.c.id == job_id))
        if not rows:
            raise create_job_not_found_error()
        return rows[0]

    async def list_job_rows(
        self, owner: str, status: JobStatus | None, after_job_id: str | None, limit: int
    ) -> list[DatabaseRow]:
        """Return up to `limit` jobs of `owner`, newest first, optionally with `status` or older than `after_job_id`."""
        query = _select_visible_jobs(owner)
        if status:
            query = query.where(jobs_table.c.status == status)
        if after_job_id:
            query = query.where(jobs_table.c.id < after_job_id)
        return await self._database.fetch_rows(query.order_by(jobs_table.c.id.desc()).limit(limit))

    async def get_page_json(self, job_id: str, page_number: int) -> bytes:
        """Return the JSON of the page `page_number` of the job `job_id`, or raise `NotFoundError` if it is unsaved."""
        rows = await self._database.fetch_rows(
            select(pages_table.c.content).where(pages_table.c.job == job_id, pages_table.c.number == page_number)
        )
        if not rows:
            raise NotFoundError(f"Page {page_number} has not been read.")
        return bytes(rows[0].content)

    async def iter_page_events(self, job_id: str, last_event_id: int = 0) -> AsyncIterator[tuple[int, bytes]]:
        """Yield the event id and the JSON of each page of `job_id` saved after `last_event_id`, in the order saved."""
        query = (
            select(pages_table.c.event, pages_table.c.content)
            .where(pages_table.c.job == job_id)
            .order_by(pages_table.c.event)
            .limit(_PAGES_PER_STATEMENT)
        )
        while rows := await self._database.fetch_rows(query.where(pages_table.c.event > last_event_id)):
            for event_id, page_json in rows:
                last_event_id = event_id
                yield event_id, page_json

    async def put_file(
        self, job_id: str, file_key: str, file: IO[bytes], transaction_guard: Callable[[Connection], None] | None
    ) -> None:
        """Store the rest of `file` as the file `file_key` of the job `job_id`, replacing any earlier chunks.

        Each chunk has its own transaction. `transaction_guard` is called at the start of each, and may raise to abort.
        """

        def write_chunk(chunk_index: int, chunk: bytes, connection: Connection) -> None:
            if transaction_guard:
                transaction_guard(connection)
            connection.execute(
                delete(file_chunks_table).where(
                    *_build_file_conditions(job_id, file_key), file_chunks_table.c.number >= chunk_index
                )
            )
            connection.execute(
                insert(file_chunks_table).values(job=job_id, file=file_key, number=chunk_index, content=chunk)
            )

        chunk_index = 0
        while chunk := await asyncio.to_thread(file.read, _FILE_CHUNK_BYTES):
            await self._database.run_transaction(partial(write_chunk, chunk_index, chunk))
            chunk_index += 1

    async def has_file(self, job_id: str, file_key: str) -> bool:
        """Return whether any chunk of the file `file_key` of the job `job_id` is stored."""
        query = select(file_chunks_table.c.number).where(*_build_file_conditions(job_id, file_key))
        return bool(await self._database.fetch_rows(query))

    async def copy_file(self, job_id: str, file_key: str, output_file: IO[bytes]) -> bool:
        """Write the file `file_key` of the job `job_id` to `output_file`, and return whether such a file exists."""
        query = select(file_chunks_table.c.content).where(*_build_file_conditions(job_id, file_key))
        chunk_index = 0
        while rows := await self._database.fetch_rows(query.where(file_chunks_table.c.number == chunk_index)):
            await asyncio.to_thread(output_file.write, rows[0].content)
            chunk_index += 1
        output_file.flush()
        return chunk_index > 0

    async def expire_job(self, job_id: str) -> None:
        """Hide the job `job_id` and mark it as expired, so that `delete_expired_jobs` deletes it."""
        await self._database.execute_statement(
            update(jobs_table).where(jobs_table.c.id == job_id).values(status=_HIDDEN_STATUS, expires=0)
        )

    async def delete_expired_jobs(self) -> None:
        """Delete every expired job with its files and pages."""
        rows = await self._database.fetch_rows(select(jobs_table.c.id).where(jobs_table.c.expires <= DATABASE_NOW))
        for (job_id,) in rows:
            await self._delete_in_batches(file_chunks_table, job_id, batch_size=1)
            await self._delete_in_batches(pages_table, job_id, batch_size=_PAGES_PER_STATEMENT)
            await self._database.execute_statement(
                delete(jobs_table).where(jobs_table.c.id == job_id), secure_delete=True
            )

    async def _delete_in_batches(self, table: Table, job_id: str, batch_size: int) -> None:
        """Delete the rows of the job `job_id` from `table`, up to `batch_size` values of `number` per transaction."""
        batch_numbers = select(table.c.number).where(table.c.job == job_id).limit(batch_size)
        statement = delete(table).where(table.c.job == job_id, table.c.number.in_(batch_numbers))
        while await self._database.execute_statement(statement):
            pass

    def _insert_hidden_job(self, column_values: dict[str, Any], connection: Connection) -> None:
        """Insert a hidden job with `column_values`, then raise `TooLargeError` if its owner is over the quota."""
        connection.execute(
            insert(jobs_table).values(
                **column_values,
                status=_HIDDEN_STATUS,
                created=DATABASE_NOW,
                expires=DATABASE_NOW + _UPLOAD_EXPIRY_SECONDS,
            )
        )
        quota_query = select(func.count(), func.sum(jobs_table.c.size)).where(
            jobs_table.c.owner == column_values["owner"], _build_unexpired_condition()
        )
        job_count, stored_bytes = connection.execute(quota_query).one()
        if job_count > MAX_JOBS_PER_OWNER or stored_bytes > self._max_stored_mb * 2**20:
            raise TooLargeError(
                f"A key may keep {MAX_JOBS_PER_OWNER} jobs, with {self._max_stored_mb} MB of files; delete some."
            )


def is_job_id(text: str) -> bool:
    """Return whether `text` has the form of a job id: 32 lowercase hexadecimal digits."""
    return bool(re.fullmatch("[0-9a-f]{32}", text))


def create_job_not_found_error() -> NotFoundError:
    return NotFoundError("There is no such job; it may have expired.")


def _build_unexpired_condition() -> ColumnElement[bool]:
    """Return a SQL condition that matches jobs with no expiry time, or with one in the future."""
    return jobs_table.c.expires.is_(None) | (jobs_table.c.expires > DATABASE_NOW)


def _build_file_conditions(job_id: str, file_key: str) -> list[ColumnElement[bool]]:
    """Return SQL conditions that match the chunks of the file `file_key` of the job `job_id`."""
    return [file_chunks_table.c.job == job_id, file_chunks_table.c.file == file_key]


def _select_visible_jobs(owner: str) -> Any:
    """Return a query for the jobs of `owner` that are neither hidden nor expired."""
    return select(jobs_table).where(
        jobs_table.c.owner == owner, jobs_table.c.status != _HIDDEN_STATUS, _build_unexpired_condition()
    )


def _enqueue_job(job_id: str, owner: str, encrypted_password: str | None, connection: Connection) -> DatabaseRow:
    """Queue the hidden job `job_id` of `owner`, store its password, clear its expiry time, and return its row."""
    queue_position = _compute_queue_position(connection, owner)
    statement = (
        update(jobs_table)
        .where(jobs_table.c.id == job_id)
        .values(status="queued", password=encrypted_password, expires=None, turn=queue_position)
    )
    return connection.execute(statement.returning(jobs_table)).one()


def _compute_queue_position(connection: Connection, owner: str) -> int:
    """Return the `turn` column for a new job of `owner`, such that owners are served round-robin.

    It is one after the owner's last unfinished job, or that of the head of the queue if that is greater.
    """
    next_owner_position = select(func.max(jobs_table.c.turn) + 1).where(
        jobs_table.c.owner == owner, jobs_table.c.status.in_(UNFINISHED_STATUSES)
    )
    head_position = select(func.min(jobs_table.c.turn)).where(jobs_table.c.status == "queued")
    return max(connection.scalar(next_owner_position) or 0, connection.scalar(head_position) or 0)
