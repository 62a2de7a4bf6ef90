import os
import subprocess
import tempfile
from unittest.mock import Mock

import httpx
import pytest

from bench.servers import start_longread_server
from longread.common.temp_directories import create_temp_directory, remove_stale_temp_directories
from tests.support.paced_cli import CRASH_TRIGGER_TEXT, FixedLatencyCli
from tests.support.pdfs import build_pdf


def test_cleanup_keeps_locked_and_foreign_directories(tmp_path):
    (tmp_path / "longread-notes").mkdir()
    (tmp_path / "longread-notes/lock").touch()
    (tmp_path / "longread-scratch-notes").mkdir()
    with create_temp_directory(tmp_path) as directory:
        assert (remove_stale_temp_directories(tmp_path), directory.is_dir(), directory.stat().st_mode & 0o077) == (
            [],
            True,
            0,
        )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["longread-notes", "longread-scratch-notes"]


def test_cleanup_without_a_temp_directory_removes_nothing(monkeypatch):
    monkeypatch.setattr(tempfile, "gettempdir", Mock(side_effect=FileNotFoundError))
    assert remove_stale_temp_directories() == []


def test_uploads_of_a_killed_server_are_removed_by_the_next_command(tmp_path):
    paced_cli = FixedLatencyCli(tmp_path)
    with start_longread_server(program=(*paced_cli.program, "serve")) as server:
        server.http_client.post("/v1/files", files={"file": build_pdf("stored")}).raise_for_status()
        with pytest.raises(httpx.TransportError):
            server.http_client.post("/ocr", files={"file": build_pdf(CRASH_TRIGGER_TEXT)})
        server.process.wait(30)
        assert len([path for path in server.scratch_directory.glob("longread*/*") if path.stat().st_size]) == 2
        environment = os.environ | {"TMPDIR": str(server.scratch_directory)}
        subprocess.run(
            [*paced_cli.program, "ocr", "-"], input=build_pdf("a"), env=environment, capture_output=True, check=True
        )
        assert not [*server.scratch_directory.glob("longread*")]
