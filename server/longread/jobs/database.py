"""Asynchronous access to the job database. All code that differs between SQLite and PostgreSQL is in this module."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from threading import Lock
from typing import Any

import sqlalchemy
from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, Engine, Executable, create_engine, event, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from longread.common.errors import LongreadError, UsageError

type DatabaseRow = sqlalchemy.Row[*tuple[Any, ...]]

_CONNECTION_COUNT = 6  # One thread per connection: half for reads, and half for writes.
_TIMEOUT_SECONDS = 10  # SQLite's busy timeout, and PostgreSQL's connect timeout.
_TCP_USER_TIMEOUT_MILLISECONDS = 3000 * _TIMEOUT_SECONDS
_MIGRATION_ADVISORY_LOCK_KEY = 0x4C6F6E67
# Deleted rows are overwritten, their space is returned to the file system, and each commit is synced to disk.
_SQLITE_PRAGMAS = (
    "auto_vacuum=FULL journal_mode=WAL synchronous=FULL secure_delete=ON foreign_keys=ON journal_size_limit=16777216"
)
# These limit how long a front end that stalls inside a transaction can block the others.
_POSTGRESQL_TIMEOUT_SQL = "SET LOCAL lock_timeout = '5s'; SET LOCAL idle_in_transaction_session_timeout = '10s'"
_POSTGRESQL_DISK_FULL_SQLSTATE = "53100"


class StorageError(LongreadError):
    """The job database or the data directory cannot be read or written."""

    kind = "storage_error"


class StorageFullError(StorageError):
    """The disk of the job database or of the data directory has too little free space."""

    kind = "disk_error"

    def __init__(self) -> None:
        super().__init__("The disk that holds the jobs is full.")


class JobDatabase:
    """Runs SQL on worker threads, and raises the driver's errors as `StorageError`."""

    def __init__(self, path_or_url: Path | str) -> None:
        """Open and migrate the database. `path_or_url` is a SQLite file as a `Path`, or a PostgreSQL URL as a `str`."""
        self._is_sqlite = isinstance(path_or_url, Path)
        if isinstance(path_or_url, Path):
            self._engine = _create_sqlite_engine(path_or_url)
        else:
            self._engine = _create_postgresql_engine(path_or_url)
        # SQLite would wait for another writer by polling, so this process's writers wait on a lock instead.
        self._write_lock: AbstractContextManager[object] = Lock() if self._is_sqlite else nullcontext()
        # A previous process may have been killed between a secure delete and its truncation.
        self._needs_wal_truncation = self._is_sqlite
        self._read_executor = ThreadPoolExecutor(_CONNECTION_COUNT // 2, "longread-database")
        self._write_executor = ThreadPoolExecutor(_CONNECTION_COUNT // 2, "longread-database")
        try:
            self._apply_migrations()
        except BaseException:
            self.close()
            raise

    async def fetch_rows(self, query: Executable) -> list[DatabaseRow]:
        """Execute the read-only `query`, and return all of its rows."""

        def execute_query() -> list[DatabaseRow]:
            with _translate_driver_errors(), self._engine.connect() as connection:
                return [*connection.execute(query)]

        return await asyncio.wrap_future(self._read_executor.submit(execute_query))

    async def run_transaction[T](self, operation: Callable[[Connection], T], *, secure_delete: bool = False) -> T:
        """Call `operation` in one transaction on a worker thread, commit, and return its result.

        SQLite begins the transaction at the first write. Cancelling the caller does not roll back a transaction that
        has started. `secure_delete` also removes the deleted data from SQLite's write-ahead log.
        """

        def execute_transaction() -> T:
            with self._write_lock, _translate_driver_errors():
                with self._engine.begin() as connection:
                    if not self._is_sqlite:
                        connection.exec_driver_sql(_POSTGRESQL_TIMEOUT_SQL)
                    result = operation(connection)
                self._needs_wal_truncation |= secure_delete and self._is_sqlite
                self._truncate_wal_if_needed()
            return result

        return await asyncio.wrap_future(self._write_executor.submit(execute_transaction))

    async def execute_statement(self, statement: Executable, *, secure_delete: bool = False) -> int:
        """Execute `statement` with `run_transaction`, and return the number of affected rows."""
        return await self.run_transaction(
            lambda connection: connection.execute(statement).rowcount, secure_delete=secure_delete
        )

    def close(self) -> None:
        """Wait for the submitted queries and transactions, and close all connections."""
        self._read_executor.shutdown()
        self._write_executor.shutdown()
        self._engine.dispose()

    def _truncate_wal_if_needed(self) -> None:
        """Truncate SQLite's write-ahead log, which would keep deleted data. On failure, the next write tries again."""
        if self._needs_wal_truncation:
            with suppress(DBAPIError), self._engine.connect() as connection:
                is_blocked = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
                self._needs_wal_truncation = bool(is_blocked)

    def _apply_migrations(self) -> None:
        """Upgrade the schema to the current format in one transaction, under a lock that excludes other front ends."""
        lock_sql = (
            "BEGIN IMMEDIATE" if self._is_sqlite else f"SELECT pg_advisory_xact_lock({_MIGRATION_ADVISORY_LOCK_KEY})"
        )
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(lock_sql)
                config = Config(attributes={"connection": connection})
                config.set_main_option("script_location", f"{__package__}:migrations")
                command.upgrade(config, "head")
        except CommandError as error:
            raise StorageError("A newer Longread has written the jobs' database; upgrade this one.") from error
        except DBAPIError as error:
            cause = str(error.orig).strip().partition("\n")[0].rstrip(".")
            raise StorageError(f"The jobs' database cannot be opened ({cause}).") from error


def _create_sqlite_engine(path: Path) -> Engine:
    """Return an engine for the SQLite file `path` that applies `_SQLITE_PRAGMAS` to each new connection."""

    def apply_pragmas(connection: sqlite3.Connection, _: object) -> None:
        for pragma in _SQLITE_PRAGMAS.split():
            connection.execute(f"PRAGMA {pragma}")

    engine = _create_pooled_engine(URL.create("sqlite", database=str(path)), timeout=_TIMEOUT_SECONDS)
    event.listen(engine, "connect", apply_pragmas)
    return engine


def _create_postgresql_engine(database_url: str) -> Engine:
    """Return a psycopg engine for `database_url`, or raise `UsageError` if that is not a PostgreSQL URL."""
    try:
        url = make_url(database_url.strip())
    except (ArgumentError, ValueError):
        url = URL.create("none")
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise UsageError("The database must be a URL like postgresql://user:password@host/name.")
    try:
        return _create_pooled_engine(
            url.set(drivername="postgresql+psycopg"),
            connect_timeout=_TIMEOUT_SECONDS,
            tcp_user_timeout=_TCP_USER_TIMEOUT_MILLISECONDS,
        )
    except ImportError as error:
        raise LongreadError("PostgreSQL needs a driver; install Longread with its `postgresql` extra.") from error


def _create_pooled_engine(url: URL, **connect_args: int) -> Engine:
    """Return an engine for `url` that passes `connect_args` to the driver, and omits SQL parameters from errors."""
    is_remote = url.get_backend_name() != "sqlite"
    return create_engine(
        url, connect_args=connect_args, pool_size=_CONNECTION_COUNT, pool_pre_ping=is_remote, hide_parameters=True
    )


@contextmanager
def _translate_driver_errors() -> Iterator[None]:
    """Re-raise a `DBAPIError` as `StorageError`, without the driver's message, which may name a host or quote a row."""
    try:
        yield
    except DBAPIError as error:
        code = getattr(error.orig, "sqlite_errorname", None) or getattr(error.orig, "sqlstate", None)
        if code in ("SQLITE_FULL", _POSTGRESQL_DISK_FULL_SQLSTATE):
            raise StorageFullError from error
        raise StorageError(f"The jobs' database failed or cannot be reached ({code or 'no connection'}).") from error
