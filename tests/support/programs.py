"""System programs. A test skips where one is absent, but never in CI."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from longread_backends.sglang.port import reserve_port


def find_program(program):
    """Return the program's path or None. Debian keeps PostgreSQL's programs off the PATH."""
    return shutil.which(program) or next(map(str, sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{program}"))), None)


def require_program(program):
    return pytest.mark.skipif(not (find_program(program) or "CI" in os.environ), reason=f"needs {program}")


class PostgresServer:
    def __init__(self, data_directory, user, port):
        self._data_directory = data_directory
        self._user = user
        self._port = port
        self._database_count = 0
        self._run_program(
            "initdb",
            "--username=longread",
            "--auth=trust",
            "--no-sync",
            "--encoding=UTF8",
            "--locale=C",
            data_directory,
        )

    def run_pg_ctl(self, action):
        options = f"--options=-p {self._port} -h 127.0.0.1 -k ''"
        self._run_program(
            "pg_ctl",
            action,
            f"--pgdata={self._data_directory}",
            f"--log={self._data_directory}/log",
            "--mode=immediate",
            options,
        )

    def create_database(self):
        """Create an empty database and return its URL."""
        self._database_count += 1
        self._run_program(
            "createdb", "--host=127.0.0.1", f"--port={self._port}", "--username=longread", f"d{self._database_count}"
        )
        return f"postgresql://longread@127.0.0.1:{self._port}/d{self._database_count}"

    def _run_program(self, program, *arguments):
        subprocess.run(
            [find_program(program), *arguments],
            user=self._user,
            cwd=self._data_directory,
            check=True,
            capture_output=True,
        )


@contextmanager
def start_postgres():
    """Yield a running server. Under root it runs as the user postgres, since it refuses root."""
    with reserve_port() as port, tempfile.TemporaryDirectory() as data_directory:
        user = "postgres" if os.geteuid() == 0 else None
        if user:
            shutil.chown(data_directory, user)
        server = PostgresServer(data_directory, user, port)
        server.run_pg_ctl("start")
        try:
            yield server
        finally:
            server.run_pg_ctl("stop")
