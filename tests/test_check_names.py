"""The naming check of `make lint`."""

import subprocess
import sys

import pytest

from tests.support import REPOSITORY_ROOT

MODELS = "longread_backends/models"


def run_check(directory, sources_by_path):
    for path, source in sources_by_path.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(source)
    command = [sys.executable, REPOSITORY_ROOT / "scripts/check_names.py", directory]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("sources_by_path", "expected_message"),
    [
        ({"a.py": "def settle(): ..."}, "a.py:1: `settle` is one word"),
        ({"a.py": "class A:\n    async def _load(self): ..."}, "a.py:2: `_load` is one word"),
        ({"a.py": "def read_file(output_folder): ..."}, "`output_folder` uses an everyday word"),
        ({"a.py": "_MOST_SEGMENTS = 3"}, "`_MOST_SEGMENTS` uses an everyday word"),
        ({"a.py": "for at in (): ..."}, "`at` uses an everyday word"),
        ({"a.py": "page._wanted = 1"}, "`_wanted` uses an everyday word"),
        ({"a.py": "class PageWitness: ..."}, "`PageWitness` uses an everyday word"),
        ({"folders.py": ""}, "`folders` uses an everyday word"),
        ({"a.js": "const erase = async (id) => id;"}, "`erase` is one word"),
        ({"a.js": "let pictureUrl;"}, "`pictureUrl` uses an everyday word"),
        ({"a.py": "class Head: ...", "b.py": "type _Head = int"}, "the type `Head` is also defined"),
        ({"a.py": "class Head: ...", f"{MODELS}/dan/a.py": "class Head: ..."}, "the type `Head` is also defined"),
    ],
)
def test_violation_is_reported(tmp_path, sources_by_path, expected_message):
    result = run_check(tmp_path, sources_by_path)
    assert (result.returncode, expected_message in result.stdout) == (1, True), result.stdout


def test_conventional_names_are_accepted(tmp_path):
    source = """
class NotFoundError:
    def __init__(self, created_at, quarter_turns, timeout_seconds, link): ...
    def forward(self): ...
    @property
    def size(self): ...
"""
    model_sources = {f"{MODELS}/{family}/encoder.py": "class Encoder: ..." for family in ("dan", "kosmos")}
    result = run_check(tmp_path, {"a.py": source} | model_sources)
    assert (result.returncode, result.stdout) == (0, "")
