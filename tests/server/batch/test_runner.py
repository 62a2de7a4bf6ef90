"""`longread ocr DIRECTORY`"""

import asyncio
import json
import logging
import os
import random
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from bench import REPOSITORY_ROOT
from longread.cli import ocr
from longread.common.errors import LongreadError
from longread.common.locks import try_acquire_file_lock
from longread_backends.protocol.errors import BackendError
from tests.support.paced_cli import FixedLatencyCli
from tests.support.pdfs import build_pdf
from tests.support.scripted_backend import ScriptedBackend, transcribe_text_lines

FORMAT_1_STATE_PATH = Path(__file__).with_name("format-1.jsonl")
STATE_KEY = "18b7cb099a9ea3f50ba899b5ba81e0d3"  # of a.txt


class DirectoryRunHarness:
    def __init__(self, directory, processor):
        self.input_directory = directory / "in"
        self.output_directory = directory / "out"
        self.requested_texts = []
        self.failing_texts = ()
        self.model = ScriptedBackend(processor, self._generate_output).model

    def write_inputs(self, files):
        for name, content in files.items():
            (self.input_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.input_directory / name).write_bytes(content)

    def run_ocr(self, **options):
        """Return the exit status, and the sorted texts of the pages that were sent to the model."""
        self.requested_texts.clear()
        path_args = {"inputs": [str(self.input_directory)], "output": str(self.output_directory)}
        return ocr.run_command(path_args | options, lambda _: self.model), sorted(self.requested_texts)

    def read_report(self, name="longread-report.jsonl"):
        lines = map(json.loads, (self.output_directory / name).read_text().splitlines())
        return [(line["input"], line["page"], line["status"]) for line in lines]

    async def _generate_output(self, request):
        text = request.draft_text_layers[0][0].text
        self.requested_texts.append(text)
        if text in self.failing_texts:
            raise BackendError("The engine died.")
        return await transcribe_text_lines(request)


def read_outputs(directory, pattern="*.md"):
    return {str(path.relative_to(directory)): path.read_text().strip() for path in directory.rglob(pattern)}


@pytest.fixture
def harness(tmp_path, granite_processor):
    return DirectoryRunHarness(tmp_path, granite_processor)


def test_tree_is_mirrored_and_every_problem_is_reported(harness, caplog):
    non_utf8_name = os.fsdecode(b"caf\xe9\n.PDF")
    harness.write_inputs(
        {
            "a.pdf": build_pdf("One"),
            "a.png": build_pdf("Two"),
            "x/y/b.pdf": build_pdf("Three", "Four"),
            "x/scan.001": build_pdf("Five"),
        }
    )
    harness.write_inputs(
        {
            non_utf8_name: build_pdf("Six"),
            "bad.pdf": b"junk",
            "locked.pdf": build_pdf("", password="p"),
            "notes.txt": b"",
            "._a.pdf": b"",
        }
    )
    (harness.input_directory / "x/loop").symlink_to(harness.input_directory)
    os.mkfifo(harness.input_directory / "pipe.pdf")
    harness.output_directory = harness.input_directory / "out"
    harness.failing_texts = ["Four"]
    with caplog.at_level(logging.INFO):
        assert harness.run_ocr()[0] == 1
    expected = {
        "a.pdf.md": "One",
        "a.png.md": "Two",
        "x/y/b.md": "Three",
        "x/scan.md": "Five",
        f"{non_utf8_name[:-4]}.md": "Six",
    }
    assert read_outputs(harness.output_directory) == expected
    assert harness.read_report() == [
        ("._a.pdf", None, "skipped"),
        *((name, None, "failed") for name in ("bad.pdf", "locked.pdf")),
        ("notes.txt", None, "skipped"),
        ("pipe.pdf", None, "failed"),
        ("x/loop/", None, "skipped"),
        ("x/y/b.pdf", 2, "failed"),
    ]
    assert "5 read, 0 done before, 3 failed, 3 skipped. Pages: 6, of which 0 suspect and 1 failed." in caplog.text
    harness.failing_texts = ()
    assert harness.run_ocr(password="p") == (1, ["Four"])
    assert read_outputs(harness.output_directory) == expected | {"x/y/b.md": "Three\n\nFour", "locked.md": ""}


def test_file_is_read_again_only_if_its_content_or_the_model_or_an_option_has_changed(harness):
    harness.write_inputs({"a.pdf": build_pdf("One", "Two"), "b.pdf": (old := build_pdf("Old"))})
    assert harness.run_ocr() == (0, ["Old", "One", "Two"])
    (harness.output_directory / "a.md").write_text("Corrected")
    (harness.input_directory / "a.pdf").touch()
    assert harness.run_ocr(draft=False, pages="all") == (0, [])
    before = (harness.input_directory / "b.pdf").stat()
    harness.write_inputs({"b.pdf": build_pdf("New").ljust(len(old))})
    os.utime(harness.input_directory / "b.pdf", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (harness.run_ocr(), read_outputs(harness.output_directory)) == (
        (0, ["New"]),
        {"a.md": "Corrected", "b.md": "New"},
    )
    (harness.output_directory / "b.md").unlink()
    assert harness.run_ocr() == (0, ["New"])
    harness.model = replace(harness.model, revision="another")
    assert harness.run_ocr() == (0, ["New", "One", "Two"])
    assert (harness.run_ocr(pages="1,5-9"), read_outputs(harness.output_directory)["a.md"]) == (
        (0, ["New", "One"]),
        "One",
    )


def test_files_that_the_run_did_not_write_are_never_replaced(harness):
    harness.write_inputs({"a.pdf": build_pdf("One"), "a.md": b"My notes", "b.pdf": build_pdf("Two")})
    harness.output_directory = harness.input_directory
    assert harness.run_ocr() == (1, ["Two"])
    assert read_outputs(harness.input_directory) == {"a.md": "My notes", "b.md": "Two"}
    for output in (harness.input_directory, harness.input_directory.parent):
        with pytest.raises(LongreadError, match="does not contain the inputs"):
            harness.run_ocr(format="pdf", output=str(output))
    with (
        try_acquire_file_lock(harness.output_directory / ".longread/lock"),
        pytest.raises(LongreadError, match="Another run"),
    ):
        harness.run_ocr()


def test_output_follows_its_input_after_a_move_or_a_name_collision(harness, tmp_path):
    harness.write_inputs(
        {"a.pdf": build_pdf("Old year"), "é/a.pdf": build_pdf("One"), "e\u0301/a.pdf": build_pdf("Two")}
    )
    assert harness.run_ocr()[0] == 0
    harness.input_directory = harness.input_directory.rename(tmp_path / "moved")
    assert harness.run_ocr() == (0, [])
    harness.write_inputs({"a.png": build_pdf("Namesake")})
    assert harness.run_ocr() == (0, ["Namesake"])
    before = read_outputs(harness.output_directory)
    harness.input_directory = tmp_path / "other"
    harness.write_inputs({"a.pdf": build_pdf("New year")})
    assert (harness.run_ocr(), read_outputs(harness.output_directory), "a.pdf.md" in before, before["a.md"]) == (
        (1, []),
        before,
        False,
        "Old year",
    )


def test_backend_outage_pauses_the_run_and_keeps_old_outputs(harness, caplog):
    harness.write_inputs({f"{number:02}.pdf": build_pdf(f"Page {number}") for number in range(30)})
    harness.run_ocr()
    before = read_outputs(harness.output_directory)
    backend = harness.model.backend
    script = harness.model.backend.script

    async def fail_during_outage(request):
        if backend.call_count == 31:
            backend.is_loaded = False
            asyncio.get_running_loop().call_later(1.5, setattr, backend, "is_loaded", True)
        if not backend.is_loaded:
            raise BackendError("The engine died.")
        return await script(request)

    backend.script = fail_during_outage
    assert (harness.run_ocr(figures=True)[0], read_outputs(harness.output_directory)) == (1, before)
    assert ("Waiting for it" in caplog.text, 0 < len(harness.read_report()) < 15) == (True, True)


def test_shards_partition_several_inputs(harness):
    harness.write_inputs(
        {f"{directory}/{n}.pdf": build_pdf(f"Page {directory}{n}") for directory in "xy" for n in range(6)}
        | {"z.pdf": build_pdf("Z")}
    )
    inputs = [*map(str, harness.input_directory.iterdir())]
    first, second = (harness.run_ocr(inputs=inputs, shard=shard)[1] for shard in ("1/2", "2 of 2"))
    assert (len(first + second), len({*first, *second}), bool(first and second)) == (13, 13, True)
    assert (read_outputs(harness.output_directory)["y/5.md"], harness.read_report("longread-report-2-of-2.jsonl")) == (
        "Page y5",
        [],
    )
    assert harness.run_ocr(inputs=inputs) == (0, [])


def test_format_1_state_with_a_truncated_last_line_is_resumed(harness):
    harness.write_inputs({"a.pdf": (REPOSITORY_ROOT / "examples/sample.pdf").read_bytes()})
    state_path = harness.output_directory / ".longread" / Path(STATE_KEY[:2], STATE_KEY[2:])
    state_path.parent.mkdir(parents=True)
    state_path.write_bytes(FORMAT_1_STATE_PATH.read_bytes() + b'{"page":{"number":2,"wi')
    harness.run_ocr(format="text")
    first, second = (harness.output_directory / "a.txt").read_text().split("\f")
    assert (first, bool(second.strip())) == ("Read long ago\n", True)
    state_path.write_text('{"version": 999}')
    assert (
        harness.run_ocr(format="text"),
        "newer" in (harness.output_directory / "longread-report.jsonl").read_text(),
    ) == (
        (1, []),
        True,
    )


@pytest.mark.parametrize("kill_count", [2, pytest.param(20, marks=pytest.mark.slow)])
def test_repeatedly_killed_run_loses_no_page(harness, tmp_path, kill_count):
    rng = random.Random(kill_count)
    paced_cli = FixedLatencyCli(tmp_path)
    sizes = [rng.choice([1, 1, 2, 9, 30]) for _ in range(3 * kill_count)] + [25 * kill_count]
    harness.write_inputs(
        {f"{n % 3}/{n}.pdf": build_pdf(*(f"File {n} page {p}" for p in range(size))) for n, size in enumerate(sizes)}
    )
    command = [*paced_cli.program, "ocr", harness.input_directory, "-o", harness.output_directory, "--format=json"]
    finished = set()
    for is_last in [False] * kill_count + [True]:
        start = len(paced_cli.read_requested_pages())
        with subprocess.Popen(command, cwd=REPOSITORY_ROOT) as process:
            while not is_last and len(paced_cli.read_requested_pages()) == start and process.poll() is None:
                time.sleep(0.01)
            if not is_last:
                time.sleep(rng.uniform(0, 0.6))
                process.kill()
        assert process.returncode == (0 if is_last else -9)
        assert not finished & {*paced_cli.read_requested_pages()[start:]}
        finished |= read_finished_page_texts(harness.output_directory)
    assert len(paced_cli.read_requested_pages()) <= sum(sizes) + 6 * kill_count  # in flight at each kill
    killed = read_results_without_usage(harness.output_directory)
    shutil.rmtree(harness.output_directory)
    assert (harness.run_ocr(format="json")[0], read_results_without_usage(harness.output_directory)) == (0, killed)


def read_finished_page_texts(output):
    pages = [page for text in read_outputs(output, "*.json").values() for page in json.loads(text)["pages"]]
    for state_path in output.glob(".longread/*/[!.]*"):
        pages += [json.loads(line)["page"] for line in state_path.read_text().split("\n")[1:-1]]
    return {page["markdown"] for page in pages}


def read_results_without_usage(output):
    assert not [*output.rglob("*.part")]
    return {name: json.loads(text) | {"usage": None} for name, text in read_outputs(output, "*.json").items()}


def test_result_name_that_is_too_long_fails_before_the_file_is_read(granite_processor, tmp_path):
    harness = DirectoryRunHarness(tmp_path, granite_processor)
    name = "x" * 251 + ".pdf"
    harness.write_inputs({name: build_pdf("Alpha"), "b.pdf": build_pdf("Beta")})
    assert harness.run_ocr(format="json") == (1, ["Beta"])
    assert harness.read_report() == [(name, None, "failed")]
