"""The job as the API returns it, and the types that the database stores as JSON."""

from dataclasses import dataclass
from typing import Literal, Self

import msgspec

from longread.common.formats import FormatName
from longread.common.result import Usage
from longread.jobs.database import DatabaseRow

type JobStatus = Literal["queued", "running", "done", "failed", "cancelled"]

UNFINISHED_STATUSES = ("queued", "running")


@dataclass(frozen=True)
class JobOptions:
    """The options of a submitted job. The field names are the stored JSON keys of the `order` column."""

    filename: str
    format: FormatName
    pages: str | None
    pages_per_pass: str
    draft: bool
    figures: bool


# The field names are the JSON keys in API responses and in the `error` column.
@dataclass(frozen=True)
class JobErrorInfo:
    """The error that made a job fail."""

    type: str
    message: str


@dataclass(frozen=True)
class Job:
    """A job's status and progress. `pages_done` includes suspect and failed pages. Times are Unix seconds."""

    id: str
    status: JobStatus
    filename: str
    format: FormatName
    pages_total: int
    pages_done: int
    pages_suspect: int
    pages_failed: int
    model: str | None
    usage: Usage
    error: JobErrorInfo | None
    created_at: int
    ended_at: int | None
    expires_at: int | None

    @classmethod
    def from_row(cls, row: DatabaseRow) -> Self:
        """Build a job from a `row` of `jobs_table`."""
        job_options = decode_job_options(row)
        return cls(
            id=row.id,
            status=row.status,
            filename=job_options.filename,
            format=job_options.format,
            pages_total=row.pages_total,
            pages_done=row.pages_done,
            pages_suspect=row.pages_suspect,
            pages_failed=row.pages_failed,
            model=row.model,
            usage=msgspec.json.decode(row.usage or "{}", type=Usage),
            error=msgspec.json.decode(row.error, type=JobErrorInfo) if row.error else None,
            created_at=row.created,
            ended_at=row.ended,
            expires_at=row.expires,
        )


def decode_job_options(row: DatabaseRow) -> JobOptions:
    """Decode the JSON in the `order` column of a `row` of `jobs_table`."""
    return msgspec.json.decode(row.order, type=JobOptions)
