"""The reader with real render workers and a scripted model."""

import asyncio
import io
import tempfile

import pytest

from longread.common.errors import InputError, PageRangeError, PasswordError, UsageError
from longread_backends.protocol.errors import BackendError
from tests.support.pdfs import build_nested_forms_pdf, build_pdf
from tests.support.scripted_backend import (
    ScriptedBackend,
    echo_text_layer,
    read_document,
    read_with_backend,
    run_with_reader,
    wait_until,
)


@pytest.fixture
def backend(granite_processor):
    return ScriptedBackend(granite_processor)


def test_pages_come_in_order_though_they_finish_out_of_order(backend):
    async def delay_first_page(request):
        if request.draft_text_layers[0][0].text == "one":
            await wait_until(lambda: backend.call_count == 3 and backend.running_count == 1)
        return await echo_text_layer(request)

    backend.script = delay_first_page
    document = read_with_backend(backend, build_pdf("one", "skipped", "three", "four"), pages="4,1,3-4")
    assert [(page.number, page.status) for page in document.pages] == [(1, "ok"), (3, "ok"), (4, "ok")]
    assert document.markdown == "one\n\nthree\n\nfour"
    assert document.pages[0].blocks[0].box == (30, 40, 150, 50)
    assert (document.usage.forward_passes, document.pages[0].confidence) == (9, 0.952)


def test_blank_page_sends_no_model_request(backend):
    document = read_with_backend(backend, build_pdf("", ".", ""))
    assert ([page.status for page in document.pages], backend.call_count) == (["blank", "ok", "blank"], 1)


def test_late_failure_fails_only_its_page(backend):
    async def generate_output(request):
        if request.draft_text_layers[0][0].text == "ninth":
            raise BackendError("The engine died.")
        return await echo_text_layer(request)

    backend.script = generate_output
    pages = read_with_backend(backend, build_pdf(*["good"] * 8, "ninth", "good")).pages
    assert [(page.status, page.reason) for page in pages[7:]] == [
        ("ok", None),
        ("failed", "The engine died."),
        ("ok", None),
    ]
    assert [page.markdown for page in pages] == [*["good"] * 8, "", "good"]


@pytest.mark.parametrize(
    ("file", "options", "error", "cause"),
    [
        (b"", {}, InputError, "The file is empty"),
        (b"Dear reader,", {}, InputError, "not a PDF or an image"),
        (b"<html><body>Please sign in</body></html>", {}, InputError, "not a PDF or an image"),
        (b"%PDF-1.7\n", {}, InputError, "damaged"),
        ("no/such/file.pdf", {}, InputError, "no such file"),
        ("~draft.pdf", {}, InputError, "no such file"),
        (io.StringIO("%PDF"), {}, UsageError, "binary mode"),
        (".", {}, InputError, "is a directory"),
        (build_pdf("x", password="open"), {}, PasswordError, "needs a password"),
        (build_pdf("x", password="open"), {"password": "shut"}, PasswordError, "password is wrong"),
        (build_pdf("x", "y"), {"pages": "2-3"}, PageRangeError, "no page 3; the last is page 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_is_rejected_before_the_model_loads(backend, file, options, error, cause):
    backend.start = None
    with pytest.raises(error, match=cause):
        read_with_backend(backend, file, **options)


def test_paths_bytes_streams_and_encrypted_files_are_all_accepted(backend, tmp_path, monkeypatch):
    (tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    path = tmp_path / "été 1.JPG"
    path.write_bytes(build_pdf("x"))
    files = [
        path,
        str(path),
        io.BytesIO(build_pdf("x")),
        bytearray(build_pdf("x")),
        b"junk\r\n" + build_pdf("x"),
        build_pdf("x", owner_password="o"),
        build_pdf("x", password="é"),
    ]

    async def run_scenario(reader):
        return [(await read_document(reader, file, password="é")).markdown for file in files]

    assert run_with_reader(backend, run_scenario) == ["x"] * len(files)
    assert not list((tmp_path / "scratch").iterdir())


def test_render_timeout_fails_only_its_page(backend):
    first, second = run_with_reader(
        backend, lambda reader: read_document(reader, build_nested_forms_pdf()), render_seconds=5
    ).pages
    assert (first.status, first.reason, second.markdown) == (
        "failed",
        "Rendering did not finish in 5 seconds.",
        "second",
    )


def test_render_ahead_is_bounded_and_closing_the_pipeline_cancels(backend):
    backend.script = lambda _: asyncio.Event().wait()

    async def run_scenario(reader):
        async with reader.open_pipeline(build_pdf(*["page"] * 50)):
            await wait_until(lambda: backend.call_count == 4)
            await asyncio.sleep(1)
        return backend.call_count, backend.running_count

    assert run_with_reader(backend, run_scenario) == (4, 0)


@pytest.mark.parametrize("concurrency", [2, 512])
def test_short_document_does_not_wait_for_a_long_one(backend, concurrency):
    backend.concurrency = concurrency

    async def run_scenario(reader):
        long_task = asyncio.create_task(read_document(reader, build_pdf(*["long"] * 60)))
        await wait_until(lambda: backend.call_count)
        await read_document(reader, build_pdf("short"))
        call_count = backend.call_count
        return call_count, len((await long_task).pages)

    call_count, pages = run_with_reader(backend, run_scenario)
    assert (call_count < (20 if concurrency == 2 else 45), pages) == (True, 60)
