"""`longread ocr`, as a process."""

import json
import subprocess
import sys
import tomllib
from unittest.mock import Mock

import click
import pytest
from pydantic import SecretStr

from bench import CORPUS_DIRECTORY, REPOSITORY_ROOT
from longread import Reader, cli
from longread.common.settings import OcrSettings, ServerSettings
from tests.support import SAMPLE_PDF_PATH, needs_corpus
from tests.support.pdfs import build_pdf
from tests.support.tables import assert_invoice_table, assert_nics_table, assert_warn_report_table


@pytest.fixture
def longread(tmp_path):
    def run_longread(*arguments, stdin=b""):
        command = [sys.executable, "-m", "longread", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True)
        return result.returncode, result.stdout.decode(), result.stderr.decode()

    return run_longread


def test_sample_is_transcribed_to_markdown(longread):
    status, markdown, _ = longread("ocr", SAMPLE_PDF_PATH)
    lines = [" ".join(line.split()) for line in markdown.splitlines()]
    assert status == 0
    assert lines[0].lstrip("#") == " Measuring Gravity with a Pendulum"
    assert {"## 2 Method", "4. Time twenty full swings, and divide by twenty."} <= set(lines)
    assert {"| 1.00 | 2.006 | 40.1 | 29.9 |", "- Reaction time adds about 0.2 seconds to each timing."} <= set(lines)
    assert r"$$g=4\pi^{2}L/T^{2}$$" in markdown.replace(" ", "")


@pytest.mark.slow
@needs_corpus
@pytest.mark.timeout(1200)
def test_tables_that_the_bare_model_misreads_are_repaired():
    checks = {"invoice-contoso": assert_invoice_table, "table-warn-report-multipage": assert_warn_report_table}
    with Reader() as reader:
        for name, check in (checks | {"table-nics-dense": assert_nics_table}).items():
            check(reader.read(CORPUS_DIRECTORY / f"digital/{name}.pdf", pages=1).pages[0])


@pytest.mark.slow
@needs_corpus
def test_four_rotations_give_one_text():
    with Reader() as reader:
        pages = reader.read(CORPUS_DIRECTORY / "scans/brochure-four-rotations.pdf").pages
    assert len({page.markdown for page in pages}) == 1


def test_invalid_input_exits_1_and_other_inputs_are_written(longread, tiny_granite_checkpoint, tmp_path):
    for name, content in {"a.pdf": build_pdf(""), "a.png": build_pdf("", ""), "bad.pdf": b""}.items():
        (tmp_path / name).write_bytes(content)
    inputs = "a.pdf", "bad.pdf", "a.png", "-"
    options = "-o", "out", "--format", "JSON", "--model", tiny_granite_checkpoint.name
    status, output, messages = longread("ocr", *inputs, *options, stdin=build_pdf("", "", ""))
    pages = {path.name: len(json.loads(path.read_text())["pages"]) for path in (tmp_path / "out").iterdir()}
    assert (status, output, pages) == (1, "", {"a.pdf.json": 1, "a.png.json": 2, "stdin.json": 3})
    assert "longread: bad.pdf: The file is empty.\n" in messages


def test_pipe_is_read_by_its_name(longread, tiny_granite_checkpoint):
    status, output, _ = longread(
        "ocr", "/dev/stdin", "--format", "json", "--model", tiny_granite_checkpoint.name, stdin=build_pdf("")
    )
    assert (status, json.loads(output)["pages"][0]["status"]) == (0, "blank")


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["missing.pdf"], 1, "no such file"),
        (["locked.pdf"], 1, "needs a password"),
        (["a.pdf", "--pages", "9"], 1, "no page 9"),
        (["a.pdf", "--pages", "2-1"], 2, "backwards"),
        (["a.pdf", "--model", "./nowhere"], 1, "neither a directory nor a name"),
        (["a.pdf", "--model", "."], 1, "has no config.json"),
        (["a.pdf", "--device", "abacus"], 1, "cannot use the device abacus"),
        (["a.pdf", "--dtype", "int3"], 2, "Invalid dtype"),
        (["a.pdf", "--window", "0"], 2, "Invalid window"),
        (["~draft.pdf", "-o", "out.md"], 1, "no such file"),
        (["a.pdf", "-o", "x" * 300], 2, "name too long"),
        (["a.pdf", "x" * 253, "-o", "out/"], 2, "name too long"),
        (["a.pdf", "--model", "x" * 300], 1, "neither a directory nor a name"),
        (["a.pdf", "b.pdf", "-o", "all.md"], 2, "need a directory"),
        (["notes.md", "-o", "notes.md"], 2, "is also an input"),
    ],
)
def test_invalid_arguments_print_one_error_line(longread, tmp_path, arguments, status, cause):
    (tmp_path / "a.pdf").write_bytes(build_pdf("a"))
    (tmp_path / "locked.pdf").write_bytes(build_pdf("a", password="p"))
    actual_status, output, messages = longread("ocr", *arguments)
    assert (actual_status, output, messages.count("\n")) == (status, "", 1)
    assert cause in messages


def test_help_imports_nothing_heavy():
    run = subprocess.run([sys.executable, "-Ximporttime", "-m", "longread", "--help"], capture_output=True, text=True)
    imported = {line.split()[-1] for line in run.stderr.splitlines()}
    assert "Usage: longread" in run.stdout
    assert not imported & {"torch", "numpy", "pydantic", "fastapi", "pymupdf"}


def test_version_option_prints_the_project_version(longread):
    version = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert longread("--version") == (0, f"longread {version}\n", "")


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        (["ocr", "a.pdf"], {}, {"draft": True, "figures": False, "format": None}),
        (["ocr", "a.pdf"], {"DRAFT": "0", "FIGURES": "1"}, {"draft": False, "figures": True}),
        (["ocr", "--no-draft", "a.pdf", "--figures"], {"DRAFT": "1"}, {"draft": False, "figures": True}),
        (["ocr", "-", "--format=JSON", "--password", "-x"], {}, {"format": "json", "password": "-x"}),
        (["serve"], {}, {"api_key": (), "no_auth": False, "allow_host": ()}),
        (["serve"], {"NO_AUTH": "1", "ALLOW_HOST": "a,b"}, {"no_auth": True, "allow_host": ("a", "b")}),
        (["serve"], {"API_KEY": "a"}, {"api_key": (SecretStr("a"),)}),
        (["serve", "--api-key=b", "--api-key=c"], {"API_KEY": "a"}, {"api_key": (SecretStr("b"), SecretStr("c"))}),
    ],
)
def test_option_overrides_its_variable_and_an_absent_one_does_not(monkeypatch, arguments, variables, expected):
    parsed_args = {}
    monkeypatch.setattr(f"longread.cli.{arguments[0]}.run_command", parsed_args.update)
    for name, value in variables.items():
        monkeypatch.setenv(f"LONGREAD_{name}", value)
    cli.main(arguments)
    settings_class = OcrSettings if arguments[0] == "ocr" else ServerSettings
    settings = settings_class.from_options({name: parsed_args.get(name) for name in settings_class.model_fields})
    assert {name: getattr(settings, name) for name in expected} == expected


@pytest.mark.parametrize("arguments", [[], ["ocr"], ["ocr", "a.pdf", "--format=doc"], ["serve", "--unknown"]])
def test_parse_error_exits_2_with_the_usage(arguments, capsys):
    assert (cli.main(arguments), "Usage: longread" in capsys.readouterr().err) == (2, True)


def test_only_ctrl_c_exits_130(monkeypatch):
    monkeypatch.setattr("longread.cli.check.run_command", Mock(side_effect=[KeyboardInterrupt, EOFError]))
    assert cli.main(["check"]) == 130
    with pytest.raises(click.Abort) as raised:
        cli.main(["check"])
    assert isinstance(raised.value.__cause__, EOFError)
