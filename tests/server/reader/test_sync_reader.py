"""The Python API, with the real engine."""

import asyncio
import subprocess
import sys

import psutil
import pytest

import longread
from tests.support.pdfs import build_pdf


def test_read_works_in_a_script_with_no_main_guard_and_without_torch(tiny_granite_checkpoint, tmp_path):
    (tmp_path / "in.pdf").write_bytes(build_pdf("one", ""))
    (tmp_path / "script.py").write_text(
        "import sys, longread\n"
        f"document = longread.read('in.pdf', model={tiny_granite_checkpoint.name!r})\n"
        "print(len(document.pages), document.usage.completion_tokens > 0, {'torch', 'pymupdf'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("2 True set()\n", "")


def test_reader_streams_under_a_running_event_loop_and_leaves_no_process(tiny_granite_checkpoint):
    async def run_notebook_cell():
        with longread.Reader(model=tiny_granite_checkpoint.name) as reader:
            assert next(reader.stream(build_pdf(*"abcdefghijklmnopqrst"))).number == 1
            assert [page.number for page in reader.stream(build_pdf("a", "", "c"), pages="2-")] == [2, 3]
        with pytest.raises(longread.LongreadError, match="closed"):
            reader.read(build_pdf("a"))

    before = psutil.Process().children()
    asyncio.run(run_notebook_cell())
    assert psutil.Process().children() == before


def test_unknown_setting_is_reported():
    with pytest.raises(longread.LongreadError, match="Invalid modle: not a known option"):
        longread.Reader(modle="x")
