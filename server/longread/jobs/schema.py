"""The tables of the current database format. Any change, including a column's name, needs a migration."""

from sqlalchemy import BigInteger, Column, ForeignKey, Index, Integer, LargeBinary, MetaData, Table, Text, cast, func

metadata = MetaData()

# `created`, `ended`, `expires` and `until` are Unix times in seconds.
jobs_table = Table(
    "longread_jobs",
    metadata,
    Column("id", Text, primary_key=True),  # sorts by submission time
    Column("owner", Text, nullable=False),
    Column("status", Text, nullable=False),  # a `JobStatus`, or `hidden` while the file is being written or deleted
    Column("order", Text, nullable=False),  # `JobOptions` as JSON
    Column("password", Text),  # encrypted by `PasswordCipher`
    Column("size", BigInteger, nullable=False),  # of the uploaded file, in bytes
    Column("model", Text),
    Column("usage", Text),  # `Usage` as JSON
    Column("error", Text),  # `JobErrorInfo` as JSON
    *(Column(f"pages_{kind}", Integer, nullable=False, default=0) for kind in ("total", "done", "suspect", "failed")),
    Column("events", Integer, nullable=False, default=0),  # the number of page saves, and so the last event id
    Column("created", BigInteger, nullable=False),
    Column("ended", BigInteger),
    Column("expires", BigInteger),
    Column("turn", BigInteger, nullable=False, default=0),  # the round-robin position; the lowest is claimed first
    Column("holder", Text),  # the id of the front end that holds the lease
    Column("claims", Integer, nullable=False, default=0),  # a fencing token: writes of earlier claims are rejected
    Column("until", BigInteger, nullable=False, default=0),  # the end of the lease, or of the backoff if queued
    Column("strikes", Integer, nullable=False, default=0),  # the number of holders that died since the last page save
    Index("longread_jobs_queue", "status", "turn", "id"),
    Index("longread_jobs_owner", "owner", "id"),
    Index("longread_jobs_share", "owner", "status", "turn"),
    Index("longread_jobs_quota", "owner", "expires", "size"),
    Index("longread_jobs_expiry", "expires"),
)

pages_table = Table(
    "longread_pages",
    metadata,
    Column("job", Text, ForeignKey(jobs_table.c.id), primary_key=True),
    Column("number", Integer, primary_key=True),  # the page number, from 1
    Column("event", Integer, nullable=False),  # the id of the page's server-sent event
    Column("content", LargeBinary, nullable=False),  # the `Page`, as in the JSON result
    Index("longread_pages_event", "job", "event"),
)

file_chunks_table = Table(
    "longread_pieces",
    metadata,
    Column("job", Text, ForeignKey(jobs_table.c.id), primary_key=True),
    Column("file", Text, primary_key=True),  # the file key: `original`, or the format name of a stored export
    Column("number", Integer, primary_key=True),  # the chunk index, from 0
    Column("content", LargeBinary, nullable=False),
)

# The Unix time in seconds by the database's clock, which all front ends share.
DATABASE_NOW = cast(func.extract("epoch", func.now()), BigInteger)
