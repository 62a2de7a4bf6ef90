"""Tests of Mistral's SDK, and of Open WebUI's and LiteLLM's requests, against a live server with a scripted model."""

import asyncio
import time

import pymupdf
import pytest
from mistralai.client import Mistral
from mistralai.client.errors import MistralError

from longread_backends.protocol.errors import BackendError
from tests.support.colored_pages import format_doctags_block
from tests.support.live_server import API_KEY, OTHER_API_KEY, build_auth_headers, build_data_url
from tests.support.pdfs import build_pdf, build_png
from tests.support.scripted_backend import echo_text_layer

MODEL_NAME = "mistral-ocr-latest"
THREE_PAGE_PDF = build_pdf("one", "two", "three")


@pytest.fixture
def mistral_client(server):
    """A client of Mistral's SDK. Teardown deletes the files that the test uploaded."""
    with Mistral(api_key=API_KEY, server_url=server.url) as mistral_client:
        yield mistral_client
        for file in mistral_client.files.list().data:
            mistral_client.files.delete(file_id=file.id)


def test_sdk_lists_and_retrieves_model(mistral_client):
    (card,) = mistral_client.models.list().data
    assert (mistral_client.models.retrieve(model_id=card.id).id, card.capabilities.ocr) == ("scripted", True)


def upload_file(mistral_client, content=THREE_PAGE_PDF, name="a.pdf"):
    return mistral_client.files.upload(file={"file_name": name, "content": content}, purpose="ocr")


def process_ocr(mistral_client, file=THREE_PAGE_PDF, **options):
    return mistral_client.ocr.process(
        model=MODEL_NAME, document={"type": "document_url", "document_url": build_data_url(file)}, **options
    )


@pytest.fixture
def report_pdf(backend):
    """A PDF page with a header, a paragraph, a figure and a table. The backend is scripted to transcribe it."""
    document = pymupdf.open()
    page = document.new_page(width=500, height=700)
    for (x, y), text in {(60, 30): "Annual", (60, 100): "Ships came", (60, 400): "Port", (200, 400): "12"}.items():
        page.insert_text((x, y), text, fontsize=12)
    page.draw_rect((60, 200, 160, 300), fill=(0, 0, 1))
    blocks = [
        ("Annual", (55, 18, 110, 35), "page_header"),
        ("Ships came", (55, 88, 130, 105), "text"),
        ("", (60, 199, 160, 301), "picture"),
        ("<fcel>Port<fcel>12<nl>", (55, 385, 230, 406), "otsl"),
    ]
    backend.script = lambda _: asyncio.sleep(0, ("".join(format_doctags_block(*block) for block in blocks), "stop"))
    return document.tobytes()


def test_uploaded_file_is_read_by_signed_url_or_id_and_deleted(mistral_client, client):
    file = upload_file(mistral_client, name="été.pdf")
    url = mistral_client.files.get_signed_url(file_id=file.id, expiry=1).url
    for document in ({"type": "document_url", "document_url": url}, {"type": "file", "file_id": file.id}):
        result = mistral_client.ocr.process(model=MODEL_NAME, document=document, include_image_base64=False)
        assert [(page.index, page.markdown) for page in result.pages] == [(0, "one"), (1, "two"), (2, "three")]
    assert (result.usage_info.pages_processed, result.usage_info.doc_size_bytes) == (3, len(THREE_PAGE_PDF))
    assert (mistral_client.files.retrieve(file_id=file.id).filename, file.size_bytes) == (
        "été.pdf",
        len(THREE_PAGE_PDF),
    )
    assert mistral_client.files.download(file_id=file.id).read() == THREE_PAGE_PDF
    assert client.get(url, headers=build_auth_headers("none")).content == THREE_PAGE_PDF
    assert mistral_client.files.delete(file_id=file.id).deleted
    assert client.get(url).status_code == 404


def test_file_list_paginates_with_both_sdks(mistral_client, openai_client):
    file_ids = [upload_file(mistral_client, name=name).id for name in "abc"][::-1]
    file_list = mistral_client.files.list(page=1, page_size=2)
    assert ([file.id for file in file_list.data], file_list.total) == (file_ids[2:], 3)
    assert [file.id for file in openai_client.files.list(limit=2)] == file_ids
    assert [file.filename for file in mistral_client.files.list(search="B").data] == ["b"]
    deleted_ids = [openai_client.files.delete(file.id).id for file in openai_client.files.list(limit=1, order="asc")]
    assert deleted_ids == file_ids[::-1]


def test_file_of_another_api_key_returns_404(mistral_client, client):
    file_id = upload_file(mistral_client).id
    other_key_headers = build_auth_headers(OTHER_API_KEY)
    url = mistral_client.files.get_signed_url(file_id=file_id).url
    path = f"/v1/files/{file_id}"
    responses = [client.get(path + suffix, headers=other_key_headers) for suffix in ("", "/content", "/url")]
    responses.append(client.delete(path, headers=other_key_headers))
    for document in ({"file_id": file_id}, {"document_url": url}):
        responses.append(client.post("/v1/ocr", json={"document": document}, headers=other_key_headers))
    assert {(response.status_code, response.text) for response in responses} == {(404, client.get("/v1/files/x").text)}
    assert client.get("/v1/files", headers=other_key_headers).json()["data"] == []


def test_expired_file_and_expired_or_modified_signed_url_return_404(client):
    file_id = client.post("/v1/files", files={"file": THREE_PAGE_PDF}, data={"expiry": 3 / 3600}).json()["id"]
    path = f"/v1/files/{file_id}"
    expired_url, valid_url = (client.get(f"{path}/url", params={"expiry": hours}).json()["url"] for hours in (1e-6, 1))
    modified_url = valid_url.replace("token=1", "token=2")
    assert [client.get(url).status_code for url in (valid_url, expired_url, modified_url)] == [200, 404, 404]
    time.sleep(3.1)
    assert (client.get(valid_url).status_code, client.get(path).status_code) == (404, 404)


def test_signed_url_token_is_valid_only_for_its_file(mistral_client, client):
    file_id, other_file_id = (upload_file(mistral_client).id for _ in range(2))
    url = mistral_client.files.get_signed_url(file_id=file_id).url
    assert client.get(url).status_code == 200
    assert client.get(url.replace(file_id, other_file_id)).status_code == 404
    for token in ("", "9999999999", "9999999999.", "é.é"):
        assert client.get(f"/v1/files/{file_id}/download", params={"token": token}).status_code == 404


def test_signed_url_with_hyphen_in_token_is_accepted_as_document_url(mistral_client):
    file_id = upload_file(mistral_client).id
    # The signature is URL-safe base64, so about half of all tokens contain a hyphen.
    urls = (mistral_client.files.get_signed_url(file_id=file_id, expiry=hours).url for hours in range(1, 169))
    url = next(url for url in urls if "-" in url.partition("token=")[2])
    result = mistral_client.ocr.process(model=MODEL_NAME, document={"type": "document_url", "document_url": url})
    assert len(result.pages) == 3


def test_storage_quota_rejects_upload_until_file_is_deleted(mistral_client):
    first_file = upload_file(mistral_client, bytes(700_000))
    with pytest.raises(MistralError, match="delete some"):
        upload_file(mistral_client, bytes(700_000))
    mistral_client.files.delete(file_id=first_file.id)
    assert upload_file(mistral_client, bytes(700_000)).id != first_file.id


@pytest.mark.parametrize(
    ("pages", "expected_texts"), [([2, 0], ["one", "three"]), ("0", ["one"]), ("0,1-1", ["one", "two"])]
)
def test_page_indices_are_zero_based(mistral_client, pages, expected_texts):
    assert [page.markdown for page in process_ocr(mistral_client, pages=pages).pages] == expected_texts


def test_markdown_includes_headers_and_tables_by_default(mistral_client, report_pdf):
    (page,) = process_ocr(mistral_client, report_pdf).pages
    assert page.markdown == "Annual\n\nShips came\n\n![img-0.jpeg](img-0.jpeg)\n\n| Port | 12 |\n| --- | --- |"
    assert [block.type for block in page.blocks] == ["header", "text", "image", "table"]
    (image,) = page.images
    assert (image.id, image.top_left_x, image.bottom_right_y, image.image_base64) == ("img-0.jpeg", 60, 301, None)
    assert (page.dimensions.width, page.dimensions.height, page.tables, page.header) == (500, 700, [], None)


def test_options_extract_headers_tables_images_and_confidence_scores(mistral_client, report_pdf):
    options = {"extract_header": True, "table_format": "html", "confidence_scores_granularity": "block"}
    (page,) = process_ocr(mistral_client, report_pdf, include_image_base64=True, **options).pages
    assert page.header == "Annual"
    assert page.markdown == "Ships came\n\n![img-0.png](img-0.png)\n\n[tbl-0.html](tbl-0.html)"
    assert page.tables[0].content == "<table>\n<tr><td>Port</td><td>12</td></tr>\n</table>"
    assert page.images[0].image_base64.startswith("data:image/png;base64,")
    assert page.blocks[1].confidence_scores.average_content_confidence_score == 0.952
    scores = page.confidence_scores
    assert 0.9 < scores.minimum_page_confidence_score <= scores.average_page_confidence_score
    for limit in ({"image_limit": 0}, {"image_min_size": 101}):
        (page,) = process_ocr(mistral_client, report_pdf, include_blocks=False, **limit).pages
        assert (page.images, page.blocks, "img-" in page.markdown) == ([], None, False)


def test_litellm_request_with_image_and_id_is_accepted(client):
    document = {"type": "image_url", "image_url": build_data_url(build_png(""), "image/png")}
    result = client.post("/v1/ocr", json={"model": "mistral/mistral-ocr-2505", "document": document, "id": "a"}).json()
    assert ([page["status"] for page in result["pages"]], result["model"]) == (["blank"], "scripted")


def test_failed_page_has_notice_and_all_pages_failing_returns_503(mistral_client, backend):
    async def fail_second_page(request):
        if request.draft_text_layers[0][0].text == "two":
            raise BackendError("The engine died.")
        return await echo_text_layer(request)

    backend.script = fail_second_page
    page_texts = [page.markdown for page in process_ocr(mistral_client).pages]
    assert page_texts == ["one", "Page 2 could not be read: The engine died.", "three"]
    with pytest.raises(MistralError, match="The engine died") as exc_info:
        process_ocr(mistral_client, pages=[1])
    assert exc_info.value.status_code == 503


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"document_annotation_prompt": "Sum up"}, "document_annotation_prompt"),
        ({"confidence_scores_granularity": "word"}, "confidence_scores_granularity"),
        ({"pages": [3]}, "no page 3; the last is page 2"),
        ({"file": b"words"}, "not a PDF"),
    ],
)
def test_sdk_error_includes_cause(mistral_client, options, expected_message):
    with pytest.raises(MistralError, match=expected_message):
        process_ocr(mistral_client, **options)
