"""Database fixtures for the job tests."""

import pytest

from tests.support import programs


@pytest.fixture(scope="session")
def postgres():
    with programs.start_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=programs.require_program("initdb"))])
def database_location(request, tmp_path):
    """The path of a new SQLite database, or the URL of an empty PostgreSQL database."""
    if request.param == "sqlite":
        return tmp_path / "jobs.sqlite"
    return request.getfixturevalue("postgres").create_database()
