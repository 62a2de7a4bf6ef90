"""Tests of POST /ocr over HTTP, with a scripted model."""

import asyncio
import json

import pytest

from tests.support.colored_pages import build_colored_pdf
from tests.support.pdfs import build_pdf
from tests.support.scripted_backend import format_doctags_page, wait_until


def test_default_result_is_json_with_pages_and_usage(client):
    result = client.post("/ocr", files={"file": build_pdf("Café", password="p")}, data={"password": "p"}).json()
    block = {"type": "text", "box": [30, 40, 150, 50], "text": "Café", "source": "model", "confidence": 0.952}
    page = {"number": 1, "width": 300, "height": 200, "status": "ok", "reason": None, "confidence": 0.952}
    page |= {
        "checked": ["ink", "repetition", "length", "empty", "order", "text_layer"],
        "markdown": "Café",
        "blocks": [block],
        "rotation": 0,
    }
    usage = result.pop("usage")
    assert result == {"model": "scripted", "markdown": "Café", "pages": [page]}
    expected_usage_fields = (
        "prompt_tokens completion_tokens forward_passes peak_kv_tokens reread_pages seconds repair_requests"
    )
    assert " ".join(usage) == expected_usage_fields


def test_blank_page_has_same_fields_as_text_page(client):
    blank_page, text_page = client.post("/ocr", files={"file": build_pdf("", "a")}).json()["pages"]
    assert (blank_page.keys(), blank_page["confidence"]) == (text_page.keys(), None)


@pytest.mark.parametrize(
    ("format", "media_type", "expected_body"),
    [("markdown", "text/markdown", "a\\*\n\nc\n"), ("text", "text/plain", "a*\n\fc\n")],
)
def test_format_sets_media_type_and_body(client, format, media_type, expected_body):
    response = client.post("/ocr", files={"file": build_pdf("a*", "b", "c")}, data={"format": format, "pages": "1,3"})
    assert (response.headers["content-type"], response.text) == (f"{media_type}; charset=utf-8", expected_body)


@pytest.mark.parametrize(("pages_per_pass", "expected_status"), [("All", 200), ("2", 200), ("0", 400)])
def test_pages_per_pass_accepts_keyword_or_positive_integer(client, pages_per_pass, expected_status):
    response = client.post("/ocr", files={"file": build_pdf("a")}, data={"pages_per_pass": pages_per_pass})
    assert response.status_code == expected_status


def test_figures_option_embeds_data_urls(client, backend):
    backend.script = lambda _: asyncio.sleep(0, ("<picture><loc_40><loc_80><loc_90><loc_130></picture>", "stop"))
    response = client.post("/ocr", files={"file": build_pdf("?")}, data={"format": "markdown", "figures": "true"})
    assert response.text.startswith("![Figure](data:image/png;base64,")


def test_markdown_response_counts_suspect_pages_in_header(client, backend):
    backend.script = lambda _: asyncio.sleep(0, (format_doctags_page("again"), "loop"))
    response = client.post("/ocr", files={"file": build_colored_pdf(scanned=True)}, data={"format": "markdown"})
    assert response.headers["longread-suspect-pages"] == "1"


def test_page_is_streamed_before_next_page_finishes(client, backend):
    received_lines = []

    async def block_second_page_until_first_is_received(request):
        await wait_until(lambda: received_lines or request.draft_text_layers[0][0].text == "a event: done")
        return format_doctags_page(request.draft_text_layers[0][0].text.replace(" ", "\u2028\n\n")), "stop"

    backend.script = block_second_page_until_first_is_received
    with client.stream(
        "POST", "/ocr", files={"file": build_pdf("a event: done", "two")}, data={"stream": "true"}
    ) as response:
        for line in response.iter_lines():
            if line and not line.startswith(":"):
                received_lines.append(line)
    assert received_lines[0::2] == ["event: page", "event: page", "event: done"]
    first, second, done = (json.loads(line.removeprefix("data: ")) for line in received_lines[1::2])
    assert first["blocks"][0]["text"] == "a\u2028\n\nevent:\u2028\n\ndone"
    assert (first["number"], second["number"], done["usage"]["forward_passes"]) == (1, 2, 6)


@pytest.mark.parametrize(
    ("file", "form", "expected_status", "expected_type", "expected_message"),
    [
        (b"words", {"stream": "true"}, 422, "unreadable_file", "not a PDF"),
        (build_pdf("a", password="p"), {}, 422, "password_required", "needs a password"),
        (build_pdf("a"), {"pages": "2"}, 422, "page_out_of_range", "no page 2"),
        (build_pdf("a"), {"pages": "two"}, 400, "invalid_request", "not like 1-3,7"),
        (build_pdf("a"), {"format": "docx"}, 400, "invalid_request", "Invalid format"),
        (build_pdf("a"), {"page": "1"}, 400, "invalid_request", "page: not a known option"),
        (None, {"pages": "1"}, 400, "invalid_request", "Invalid file"),
        (bytes(2**21), {}, 413, "too_large", "limit of 2 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_status_error_type_and_cause(
    client, file, form, expected_status, expected_type, expected_message
):
    response = client.post("/ocr", files=file and {"file": file}, data=form)
    assert (response.status_code, response.json()["error"]["type"]) == (expected_status, expected_type)
    assert expected_message in response.json()["error"]["message"]


def test_ready_depends_on_backend_and_health_does_not(client, backend):
    client.post("/ocr", files={"file": build_pdf("")})
    for is_loaded, expected_status in ((False, 503), (True, 200)):
        backend.is_loaded = is_loaded
        assert (client.get("/health").status_code, client.get("/ready").status_code) == (200, expected_status)
    assert client.get("/ready").json() == {"status": "ready", "model": "scripted"}


def test_openapi_document_declares_multipart_form(client):
    operation = client.get("/openapi.json").json()["paths"]["/ocr"]["post"]
    assert "multipart/form-data" in operation["requestBody"]["content"]
