"""The viewer, in a real Chromium."""

import re
import threading

import pymupdf
import pytest
from playwright.sync_api import expect

from bench.browser import launch_chromium
from longread_backends.protocol.errors import BackendError
from tests.support.colored_pages import (
    EXPECTED_MARKDOWN,
    PARAGRAPH_BOXES,
    PARAGRAPH_TEXTS,
    build_colored_pdf,
    transcribe_by_color,
)
from tests.support.jobs import submit_job, wait_for_job_end
from tests.support.live_server import API_KEY, start_live_server
from tests.support.pdfs import build_pdf
from tests.support.programs import require_program
from tests.support.scripted_backend import ScriptedBackend, transcribe_text_lines, wait_until

pytestmark = require_program("chromium")

DROP_FILE_SCRIPT = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def backend(granite_processor):
    return ScriptedBackend(granite_processor)


@pytest.fixture(scope="module")
def server(backend):
    with start_live_server(backend.model, api_key=[API_KEY]) as server:
        yield server


@pytest.fixture(scope="module")
def browser(server):  # the server must start before Playwright's event loop
    expect.set_options(timeout=30_000)
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, server, backend):
    """A page that has the API key. Teardown fails on any script error, CSP violation or request to another origin."""
    backend.script = transcribe_text_lines
    problems = []
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else problems.append(dialog))
        page.on("console", lambda event: "Content Security Policy" in event.text and problems.append(event.text))
        page.on(
            "request",
            lambda event: event.url.removeprefix("blob:").startswith(server.url) or problems.append(event.url),
        )
        page.goto(server.url)
        submit_prompt(page, "wrong", "needs a key")
        submit_prompt(page, API_KEY, "key is wrong")
        yield page
    assert problems == []


def submit_prompt(page, text, expected_message):
    expect(page.get_by_role("dialog")).to_contain_text(expected_message)
    page.keyboard.type(text + "\n")


def drop_file(page, name, data):
    page.evaluate(DROP_FILE_SCRIPT, [name, [*data]])


def test_locked_scan_is_uploaded_highlighted_and_downloaded(page, backend):
    async def generate_output(request):
        return transcribe_by_color(request)

    backend.script = generate_output
    scan = pymupdf.open(stream=build_colored_pdf(scanned=True)).tobytes(
        encryption=pymupdf.PDF_ENCRYPT_AES_256, user_pw="clé"
    )
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Drop a PDF").press("Enter")
    chooser.value.set_files({"name": "letter.pdf", "mimeType": "application/pdf", "buffer": scan})
    submit_prompt(page, "clé", "needs a password")
    expect(page.locator(".document p")).to_have_text(PARAGRAPH_TEXTS)
    page.locator(".box[data-block='1']").hover()
    expect(page.locator(".document .highlighted")).to_have_text(PARAGRAPH_TEXTS[1])
    page.get_by_text(PARAGRAPH_TEXTS[0]).hover()
    translucent_color = re.compile(r"rgba\(.*, 0\.1\d*\)")
    expect(page.locator(".box.highlighted")).to_have_css("background-color", translucent_color)
    box = page.locator(".box.highlighted").bounding_box()
    image = page.locator(".page-image img").bounding_box()
    assert [(box[axis] - image[axis]) * 500 / image["width"] for axis in "xy"] == pytest.approx(
        PARAGRAPH_BOXES[0][:2], abs=3
    )
    files = {}
    for format in ("Markdown", "Searchable PDF", "HTML", "JSON", "Plain text"):
        page.get_by_role("button", name="Download").press("Enter")
        with page.expect_download() as download:
            page.get_by_role("button", name=format).press("Enter")
        files[download.value.suggested_filename] = download.value.path().read_bytes()
    assert [*files] == ["letter.md", "letter.ocr.pdf", "letter.html", "letter.json", "letter.txt"]
    assert (files["letter.md"].decode().strip(), files["letter.ocr.pdf"].startswith(scan)) == (EXPECTED_MARKDOWN, True)
    page.reload()
    submit_prompt(page, "clé", "needs a password")
    expect(page.locator(".box")).to_have_count(3)


def test_markup_in_a_document_or_its_name_stays_text(page, browser, server):
    texts = ["<script>alert(1)</script> is text", "<img src=x onerror=alert(2)> too"]
    name = "<img src=x onerror=alert(3)>.pdf"
    drop_file(page, name, build_pdf(*texts))
    expect(page.locator(".document p")).to_have_text(texts)
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    exported = server.http_client.get(f"/jobs/{page.url[-32:]}/result?format=html").text
    with browser.new_page() as exported_page:
        exported_page.set_content(exported)
        assert (
            exported_page.locator("main").inner_text().split("\n\n"),
            exported_page.locator("script, img").count(),
        ) == (texts, 0)
    page.get_by_role("link", name="Longread").click()
    page.get_by_role("button", name=f"Delete {name}").click()
    expect(page.get_by_role("link", name=name)).to_have_count(0)
    page.locator("#file").set_input_files(
        [{"name": filename, "mimeType": "", "buffer": build_pdf(filename)} for filename in ("one", "two")]
    )
    expect(page.get_by_role("listitem").first).to_have_text("two1 pageDelete")
    drop_file(page, "notes.txt", b"Not a document")
    expect(page.get_by_role("alert")).to_contain_text("notes.txt: The file is not a PDF")


def test_pages_stream_in_and_keyboard_navigation_works(page, backend):
    slow_page_released = threading.Event()

    async def generate_output(request):
        text = request.draft_text_layers[0][0].text
        await wait_until(lambda: text != "Slow" or slow_page_released.is_set())
        if text == "Broken":
            raise BackendError("The engine died.")
        return await transcribe_text_lines(request)

    backend.script = generate_output
    drop_file(page, "a.pdf", build_pdf("Upper\n\n\nLower", "Slow", "Third", "Broken"))
    expect(page.locator(".page h2")).to_have_text(["Page 1", "Page 3"])
    expect(page.get_by_role("status")).to_have_text("2 of 4 pages read")
    slow_page_released.set()
    expect(page.locator(".page h2")).to_have_text([f"Page {number}" for number in (1, 2, 3, 4)])
    page.keyboard.press("n")
    expect(page.locator(".page:focus .heading-line")).to_have_text("Page 4FailedThe engine died.")
    for _ in range(3):
        page.keyboard.press("k")
    expect(page.locator(".page:focus .box")).to_have_count(2)
    expect(page.locator(".page:focus p")).to_have_count(2)
    for key, text in (("Tab", "Upper"), ("ArrowDown", "Lower")):
        page.keyboard.press(key)
        expect(page.locator("p.highlighted")).to_have_text(text)
    expect(page.locator(".box.highlighted")).to_have_attribute("data-block", "1")


@pytest.mark.parametrize("count", [60, pytest.param(500, marks=pytest.mark.slow)])
def test_only_pages_near_the_viewport_are_loaded(page, server, count):
    pdf_bytes = build_pdf(*(f"Sheet {1 + n}" for n in range(count)))
    job = wait_for_job_end(server.http_client, submit_job(server.http_client, pdf_bytes))
    image_urls = []
    page.on("request", lambda request: request.url.endswith("/image") and image_urls.append(request.url))
    page.goto(f"{server.url}/#{job['id']}")
    expect(page.locator(".page")).to_have_count(count)
    page.get_by_role("spinbutton", name="Page").fill(str(count - 10))
    page.keyboard.press("Enter")
    expect(page.get_by_text(f"Sheet {count - 10}")).to_be_in_viewport()
    expect(page.get_by_text("Sheet 1", exact=True)).to_have_count(0)
    assert 0 < len(image_urls) < 20
