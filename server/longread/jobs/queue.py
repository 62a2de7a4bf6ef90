"""The job queue. A front end claims a job under a renewable lease, and only the latest claim can write to the job."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, case, delete, func, insert, select, update

from longread.common.result import Page, Usage
from longread.exporters.json import to_json
from longread.jobs.database import DatabaseRow, JobDatabase
from longread.jobs.job import UNFINISHED_STATUSES, JobErrorInfo, JobStatus
from longread.jobs.schema import DATABASE_NOW, jobs_table, pages_table

# A job's crash count (the `strikes` column) is the number of its holders that died since its last page save.
MIN_SUSPECT_CRASH_COUNT = 2  # From this count on, the job is suspected of causing the crashes.
_FATAL_CRASH_COUNT = 5  # At this count, the job fails.
_CRASHED_ERROR_INFO = JobErrorInfo(
    "crashed",
    f"The server or its engine died {_FATAL_CRASH_COUNT} times on this document, with no page finished in between.",
)


class ClaimLostError(Exception):
    """The claim is no longer valid: the job was cancelled, requeued or claimed again."""


@dataclass(frozen=True)
class JobQueue:
    """The queue operations of the front end `holder_id`. A `claim` is the job row that `claim_job` returned."""

    database: JobDatabase
    holder_id: str
    lease_seconds: int
    retention_seconds: int  # from the end of a job to its expiry

    async def claim_job(self, model_name: str, *, include_suspect_jobs: bool) -> DatabaseRow | None:
        """Lease the next eligible job and return its row, or None if there is none.

        Skip jobs with `MIN_SUSPECT_CRASH_COUNT` crashes or more unless `include_suspect_jobs`. Delete the pages of a
        job that a model other than `model_name` started, so that a result never mixes two models' pages.
        """
        conditions = [jobs_table.c.status == "queued", jobs_table.c.until <= DATABASE_NOW]
        if not include_suspect_jobs:
            conditions.append(jobs_table.c.strikes < MIN_SUSPECT_CRASH_COUNT)
        next_job_id = (
            select(jobs_table.c.id)
            .where(*conditions)
            .order_by(jobs_table.c.turn, jobs_table.c.id)
            .limit(1)
            .with_for_update(skip_locked=True)
        )
        lease_values = {
            "status": "running",
            "holder": self.holder_id,
            "claims": jobs_table.c.claims + 1,
            "until": DATABASE_NOW + self.lease_seconds,
        }

        def acquire_lease(connection: Connection) -> DatabaseRow | None:
            statement = update(jobs_table).where(jobs_table.c.id == next_job_id.scalar_subquery()).values(lease_values)
            row = connection.execute(statement.returning(jobs_table)).first()
            if row is None or row.model == model_name:
                return row
            return _reset_progress(connection, row.id, model_name)

        return await self.database.run_transaction(acquire_lease)

    async def get_finished_page_numbers(self, claim: DatabaseRow) -> set[int]:
        """Return the numbers of the saved pages of the job of `claim`, including those saved under earlier claims."""
        rows = await self.database.fetch_rows(select(pages_table.c.number).where(pages_table.c.job == claim.id))
        return {page_number for (page_number,) in rows}

    async def save_page(self, claim: DatabaseRow, page: Page, page_json: bytes, usage: Usage) -> None:
        """Store `page` as `page_json`, set the job's `usage`, and reset its crash count, in one transaction.

        A page that is already stored is not stored or counted again, so a call whose outcome is unknown can be
        retried. Raise `ClaimLostError` if `claim` is no longer valid.
        """

        def insert_page(connection: Connection) -> None:
            claimed_job_update = update(jobs_table).where(*_build_claim_conditions(claim))
            statement = claimed_job_update.values(usage=to_json(usage), strikes=0, events=jobs_table.c.events + 1)
            event_id = connection.scalar(statement.returning(jobs_table.c.events))
            if event_id is None:
                raise ClaimLostError
            is_already_stored = connection.scalar(
                select(func.count()).where(pages_table.c.job == claim.id, pages_table.c.number == page.number)
            )
            if is_already_stored:
                return
            connection.execute(
                insert(pages_table).values(job=claim.id, number=page.number, event=event_id, content=page_json)
            )
            counter_columns = ["pages_done"]
            if page.status in ("suspect", "failed"):
                counter_columns.append(f"pages_{page.status}")
            connection.execute(claimed_job_update.values({name: jobs_table.c[name] + 1 for name in counter_columns}))

        await self.database.run_transaction(insert_page)

    async def finish_job(self, claim: DatabaseRow, usage: Usage, error_info: JobErrorInfo | None) -> None:
        """Mark the job as failed with `error_info`, or as done if that is None. Do nothing if `claim` is lost."""
        await self._end_jobs(
            _build_claim_conditions(claim),
            "failed" if error_info else "done",
            usage=to_json(usage),
            error=error_info and to_json(error_info),
        )

    async def cancel_job(self, job_id: str) -> None:
        """Mark the job `job_id` as cancelled, unless it has already ended."""
        await self._end_jobs([jobs_table.c.id == job_id, jobs_table.c.status.in_(UNFINISHED_STATUSES)], "cancelled")

    async def renew_leases(self, job_ids: Collection[str]) -> set[str]:
        """Renew the leases of those of `job_ids` that this front end still holds, and return their ids."""
        statement = (
            update(jobs_table)
            .where(*self._build_holder_conditions(), jobs_table.c.id.in_(job_ids))
            .values(until=DATABASE_NOW + self.lease_seconds)
            .returning(jobs_table.c.id)
        )
        return await self.database.run_transaction(lambda connection: set(connection.scalars(statement)))

    async def release_leases(self) -> None:
        """Requeue every job that this front end holds, without counting a crash."""
        await self.database.execute_statement(
            update(jobs_table).where(*self._build_holder_conditions()).values(status="queued", holder=None, until=0)
        )

    async def recover_orphaned_jobs(self, dead_holder_ids: Collection[str]) -> None:
        """Requeue each running job whose lease has expired or whose holder is in `dead_holder_ids`, and count a crash.

        A job that was already a suspect gets a backoff that grows by `lease_seconds` with each crash. A job that
        reaches `_FATAL_CRASH_COUNT` fails instead.
        """
        orphaned_job_ids = select(jobs_table.c.id).where(
            jobs_table.c.status == "running",
            (jobs_table.c.until < DATABASE_NOW) | jobs_table.c.holder.in_(dead_holder_ids),
        )
        if not await self.database.fetch_rows(orphaned_job_ids.limit(1)):
            return
        is_orphaned = jobs_table.c.id.in_(orphaned_job_ids.with_for_update(skip_locked=True))
        is_fatal_crash = jobs_table.c.strikes + 1 >= _FATAL_CRASH_COUNT
        await self._end_jobs([is_orphaned, is_fatal_crash], "failed", error=to_json(_CRASHED_ERROR_INFO))
        backoff_seconds = case(
            (jobs_table.c.strikes >= MIN_SUSPECT_CRASH_COUNT, (jobs_table.c.strikes - 1) * self.lease_seconds),
            else_=0,
        )
        requeue_values = {
            "status": "queued",
            "holder": None,
            "strikes": jobs_table.c.strikes + 1,
            "until": DATABASE_NOW + backoff_seconds,
        }
        await self.database.execute_statement(update(jobs_table).where(is_orphaned).values(requeue_values))

    async def count_unfinished_jobs(self) -> dict[str, int]:
        """Return the number of jobs of all front ends for each of `UNFINISHED_STATUSES`, including counts of 0."""
        query = (
            select(jobs_table.c.status, func.count())
            .where(jobs_table.c.status.in_(UNFINISHED_STATUSES))
            .group_by(jobs_table.c.status)
        )
        return dict.fromkeys(UNFINISHED_STATUSES, 0) | {row[0]: row[1] for row in await self.database.fetch_rows(query)}

    async def _end_jobs(
        self, conditions: Sequence[ColumnElement[bool]], status: JobStatus, **column_values: object
    ) -> None:
        """Set the final `status`, the expiry time and `column_values` on the jobs that match `conditions`.

        Every job ends through this method, which guarantees that its password is erased.
        """
        rows_with_password = await self.database.fetch_rows(
            select(jobs_table.c.id).where(*conditions, jobs_table.c.password.is_not(None)).limit(1)
        )
        final_values = {
            "status": status,
            "password": None,
            "holder": None,
            "ended": DATABASE_NOW,
            "expires": DATABASE_NOW + self.retention_seconds,
        }
        await self.database.execute_statement(
            update(jobs_table).where(*conditions).values(final_values | column_values),
            secure_delete=bool(rows_with_password),
        )

    def _build_holder_conditions(self) -> list[ColumnElement[bool]]:
        """Return SQL conditions that match the running jobs of this front end."""
        return [jobs_table.c.status == "running", jobs_table.c.holder == self.holder_id]


def lock_claimed_job(claim: DatabaseRow, connection: Connection) -> None:
    """Lock the job of `claim` until the transaction of `connection` ends, or raise `ClaimLostError` if it is lost."""
    no_op_update = update(jobs_table).where(*_build_claim_conditions(claim)).values(claims=claim.claims)
    if not connection.execute(no_op_update).rowcount:
        raise ClaimLostError


def _build_claim_conditions(claim: DatabaseRow) -> list[ColumnElement[bool]]:
    """Return SQL conditions that match the job of `claim` only while it is running and has no later claim."""
    return [jobs_table.c.id == claim.id, jobs_table.c.status == "running", jobs_table.c.claims == claim.claims]


def _reset_progress(connection: Connection, job_id: str, model_name: str) -> DatabaseRow:
    """Delete the pages, page counts and usage of the job `job_id`, set its model, and return the updated row."""
    connection.execute(delete(pages_table).where(pages_table.c.job == job_id))
    initial_values = {"model": model_name, "usage": None, "pages_done": 0, "pages_suspect": 0, "pages_failed": 0}
    return connection.execute(
        update(jobs_table).where(jobs_table.c.id == job_id).values(initial_values).returning(jobs_table)
    ).one()
