"""Create format 1 of the job database: the tables of jobs, pages and file chunks."""

from alembic import op
from sqlalchemy import BigInteger, Column, ForeignKey, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    counter_columns = "pages_total", "pages_done", "pages_suspect", "pages_failed", "events", "claims", "strikes"
    op.create_table(
        "longread_jobs",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("owner", "status", "order")),
        *(Column(name, Text) for name in ("password", "model", "usage", "error", "holder")),
        *(Column(name, Integer, nullable=False) for name in counter_columns),
        *(Column(name, BigInteger, nullable=False) for name in ("size", "created", "turn", "until")),
        *(Column(name, BigInteger) for name in ("ended", "expires")),
    )
    op.create_index("longread_jobs_queue", "longread_jobs", ["status", "turn", "id"])
    op.create_index("longread_jobs_owner", "longread_jobs", ["owner", "id"])
    op.create_index("longread_jobs_share", "longread_jobs", ["owner", "status", "turn"])
    op.create_index("longread_jobs_quota", "longread_jobs", ["owner", "expires", "size"])
    op.create_index("longread_jobs_expiry", "longread_jobs", ["expires"])
    op.create_table(
        "longread_pages",
        Column("job", Text, ForeignKey("longread_jobs.id"), primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("event", Integer, nullable=False),
        Column("content", LargeBinary, nullable=False),
    )
    op.create_index("longread_pages_event", "longread_pages", ["job", "event"])
    op.create_table(
        "longread_pieces",
        Column("job", Text, ForeignKey("longread_jobs.id"), primary_key=True),
        Column("file", Text, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("content", LargeBinary, nullable=False),
    )
