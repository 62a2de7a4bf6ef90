"""Every example in the README and in docs/, as it is written: on a tiny model, and on the released one.

A comment before a block may say `slow` (released weights only), `slow, with SGLang`, or `not run:` and why.
"""

import os
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pymupdf
import pytest

from bench.servers import ServerSubprocess, start_longread_server
from bench.sglang_servers import SGLANG_BIN_DIRECTORY
from longread_backends.sglang.port import reserve_port
from tests.support import GRANITE_MODEL_ID, SAMPLE_PDF_PATH, programs
from tests.support.fleet import needs_sglang
from tests.support.manual import DOCUMENTATION_PATHS
from tests.support.pdfs import build_pdf

ADDRESS = "http://127.0.0.1:8000"
TITLE = "Measuring Gravity with a Pendulum"
CODE_BLOCK_PATTERN = re.compile(r"^(?:<!-- (.*) -->\n)?```(sh|python)\n((?s:.*?))^```", re.MULTILINE)


class ExampleSetup(NamedTuple):
    model: str
    document: bytes  # whose first page has the title


def list_examples():
    for page in DOCUMENTATION_PATHS:
        text = page.read_text()
        for block in CODE_BLOCK_PATTERN.finditer(text):
            note, language, code = block.groups("")
            if note.startswith("not run: "):
                continue
            marks = {"": [], "slow": [], "slow, with SGLang": [needs_sglang]}[note]
            marks += [programs.require_program(program) for program in ("curl", "openssl") if program in code]
            name = f"{page.name}:{text.count(chr(10), 0, block.start(2)) + 1}"
            if not note:
                yield pytest.param("tiny", language, code, id=f"{name}-tiny", marks=marks)
            yield pytest.param("released", language, code, id=f"{name}-released", marks=[*marks, pytest.mark.slow])


@pytest.fixture(scope="module")
def example_setup(request, tiny_granite_checkpoint):
    if request.param == "released":
        return ExampleSetup(GRANITE_MODEL_ID, SAMPLE_PDF_PATH.read_bytes())
    return ExampleSetup(tiny_granite_checkpoint.name, build_pdf(TITLE, ""))


@pytest.fixture(scope="module")
def server(example_setup):
    with start_longread_server(model=example_setup.model) as server:
        yield server


@pytest.fixture
def working_directory(example_setup, tiny_docowl_checkpoint, tmp_path):
    """A directory with the files that the examples name."""
    book = pymupdf.open(stream=example_setup.document)
    scan = book[0].get_pixmap(dpi=150).pil_image()
    for _ in range(6):
        book.new_page()
    for name in ("report.pdf", "a.pdf", "contract.pdf", "examples/sample.pdf", "archive/1987/a.pdf"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(example_setup.document)
    for name in ("b.png", "scan.tif", "scan.pdf"):
        scan.save(tmp_path / name, dpi=(150, 150))
    book.save(tmp_path / "book.pdf")
    (tmp_path / "mPLUG").mkdir()
    (tmp_path / "mPLUG/DocOwl2").symlink_to(tiny_docowl_checkpoint.directory)  # takes precedence over the hub
    (tmp_path / ".curlrc").write_text("fail-with-body\nnoproxy = *\n")
    return tmp_path


def assert_server_starts(command, working_directory, environment):
    with reserve_port() as port, (working_directory / "log").open("w") as log:
        environment |= {"LONGREAD_PORT": str(port)}
        with psutil.Popen(
            ["bash", "-c", f"exec env {command}"], cwd=working_directory, env=environment, stderr=log
        ) as process:
            try:
                server = ServerSubprocess(process, port, working_directory)
                with server.http_client as client:
                    server.wait_until_ready("/ready")
                    assert client.get("/ready").json()["model"] == environment["LONGREAD_MODEL"]
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
    assert process.returncode == 0


def run_example(program, working_directory, environment):
    """Run `program`, and return its stdout followed by the text of the files that it created."""
    before = {*working_directory.rglob("*")}
    run = subprocess.run(program, cwd=working_directory, env=environment, capture_output=True, text=True)
    assert (run.returncode, "Traceback" in run.stderr) == (0, False), run.stderr
    new_files = [
        path for path in {*working_directory.rglob("*")} - before if path.is_file() and ".longread" not in path.parts
    ]
    return run.stdout + "".join(
        pymupdf.open(path)[0].get_text() if path.suffix == ".pdf" else path.read_text() for path in new_files
    )


@pytest.mark.parametrize(
    ("example_setup", "language", "code"), [*list_examples()], indirect=["example_setup"], scope="module"
)
def test_documented_example_runs_unchanged(request, example_setup, working_directory, language, code):
    path = SGLANG_BIN_DIRECTORY if "sglang" in code else Path(sys.executable).parent
    environment = os.environ | {"PATH": f"{path}:{os.environ['PATH']}", "CURL_HOME": str(working_directory)}
    environment |= {"LONGREAD_MODEL": example_setup.model, "LONGREAD_DATA_DIR": str(working_directory / ".longread")}
    if ADDRESS in code:
        code = code.replace(ADDRESS, request.getfixturevalue("server").url)
    if language == "sh" and (serve := re.search(r".*longread serve.*\n\Z", code)):
        assert_server_starts(serve[0], working_directory, environment)
        code = code[: serve.start()]
    if code:
        program = [sys.executable, "-c", code] if language == "python" else ["bash", "-euo", "pipefail", "-c", code]
        output = run_example(program, working_directory, environment)
        is_random = "longread ask" in code or ("chat.completions" in code and example_setup.model != GRANITE_MODEL_ID)
        assert output.strip() if is_random else TITLE in output or "reads the sample correctly" in output
