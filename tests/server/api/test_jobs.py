"""Tests of the /jobs routes, with a SQLite database."""

import json
import shutil
import sqlite3
import stat
import threading
from contextlib import closing
from urllib.parse import quote

import pymupdf
import pytest

from longread.common.formats import OUTPUT_FORMATS
from longread_backends.protocol.errors import BackendError
from tests.support.colored_pages import PARAGRAPH_TEXTS, build_colored_pdf, transcribe_by_color
from tests.support.jobs import iter_job_events, submit_job, wait_for_job_end
from tests.support.live_server import OTHER_API_KEY, build_auth_headers, start_live_server
from tests.support.pdfs import build_pdf
from tests.support.scripted_backend import ScriptedBackend, transcribe_text_lines, wait_until

FERNET_TOKEN_PREFIX = b"gAAAAA"


async def transcribe_colored_page(request):
    return transcribe_by_color(request)


def create_blocking_script(blocked_text, release_event):
    """Return a script that blocks the page whose first line is `blocked_text` until `release_event` is set."""

    async def run_script(request):
        if request.draft_text_layers[0][0].text == blocked_text:
            await wait_until(release_event.is_set)
        return await transcribe_text_lines(request)

    return run_script


def test_job_result_matches_ocr_route_in_every_format(client, backend):
    backend.script = transcribe_colored_page
    scan = build_colored_pdf(scanned=True)
    response = client.post("/jobs", files={"file": ("é\0.pdf", scan)}, data={"format": "text"})
    job = wait_for_job_end(client, response.json())
    path = f"/jobs/{job['id']}"
    assert (response.status_code, response.headers["location"]) == (202, path)
    assert (job["status"], job["pages_done"], job["pages_total"], job["filename"][0]) == ("done", 1, 1, "é")
    assert client.get(f"{path}/result").text.split("\n\n")[0] == PARAGRAPH_TEXTS[0]
    for format in OUTPUT_FORMATS:
        job_response = client.get(f"{path}/result?format={format}")
        ocr_response = client.post("/ocr", files={"file": scan}, data={"format": format})
        if format == "json":
            assert job_response.json() | {"usage": 0} == ocr_response.json() | {"usage": 0}
        else:
            assert job_response.content == ocr_response.content
        assert job_response.headers["content-type"] == ocr_response.headers["content-type"]
        assert "sandbox" in job_response.headers["content-security-policy"]
    assert job["usage"]["completion_tokens"] > 50
    assert pymupdf.Pixmap(client.get(f"{path}/pages/1/image").content).height == 1600


def test_finished_pages_are_available_early_and_events_resume_from_last_event_id(server, client, backend):
    release_event = threading.Event()
    backend.script = create_blocking_script("Second", release_event)
    path = f"/jobs/{submit_job(client, build_pdf('First', 'Second', 'Third'))['id']}"
    server.wait_until(lambda: client.get(path).json()["pages_done"] == 2)
    assert (client.get(f"{path}/result").status_code, client.get(f"{path}/pages/2").status_code) == (409, 404)
    assert client.get(f"{path}/result?partial=true&format=markdown").text == "First\n\nThird\n"
    assert server.fetch_metrics()["queued_pages"] == 0
    events = []
    for event_name, event_id, data in iter_job_events(client, path):
        events.append((event_name, event_id, data.get("number", data["status"])))
        release_event.set()
    assert (events[0], events[-1]) == (("job", None, "running"), ("end", None, "done"))
    page_events = [(event_id, page_number) for event_name, event_id, page_number in events if event_name == "page"]
    assert ({*dict(page_events[:2]).values()}, page_events[2][1]) == ({1, 3}, 2)
    resumed_events = iter_job_events(client, path, {"Last-Event-ID": page_events[1][0]})
    assert [data["number"] for event_name, _, data in resumed_events if event_name == "page"] == [2]


def test_first_delete_cancels_job_and_keeps_pages_and_second_delete_erases_it(server, client, backend):
    backend.script = create_blocking_script("Second", threading.Event())
    path = f"/jobs/{submit_job(client, build_pdf('First', 'Second'))['id']}"
    server.wait_until(lambda: client.get(path).json()["pages_done"] and backend.running_count)
    assert client.delete(path).json()["status"] == "cancelled"
    server.wait_until(lambda: not backend.running_count)
    assert client.post(f"{path}/cancel").json()["pages_done"] == 1
    assert client.get(f"{path}/pages/1").json()["markdown"] == "First"
    assert [client.delete(path).status_code, client.get(path).status_code] == [200, 404]


def test_jobs_are_paginated_and_visible_only_to_their_api_key(client, backend):
    job_ids = [wait_for_job_end(client, submit_job(client, build_pdf("")))["id"] for _ in range(3)][::-1]
    query = {"limit": 2, "status": "done"}
    first_page = client.get("/jobs", params=query).json()
    second_page = client.get("/jobs", params=query | {"after": job_ids[1]}).json()
    assert [job["id"] for job in first_page["data"] + second_page["data"]][:3] == job_ids
    assert first_page["has_more"] is True
    other_key_headers = build_auth_headers(OTHER_API_KEY)
    assert client.get("/jobs", headers=other_key_headers).json()["data"] == []
    for path, methods in client.get("/openapi.json").json()["paths"].items():
        if path.startswith("/jobs/"):
            for method in methods:
                response = client.request(method, path.format(id=job_ids[0], number=1), headers=other_key_headers)
                assert response.status_code == 404
    assert client.get("/jobs/%00").status_code == 404


@pytest.mark.parametrize(
    ("file", "fields", "expected_status", "expected_message"),
    [
        (b"junk", {}, 422, "not a PDF"),
        (build_pdf("", password="p"), {"password": "q"}, 422, "password is wrong"),
        (build_pdf(""), {"pages": "2"}, 422, "no page 2"),
        (build_pdf(""), {"pages_per_pass": "few"}, 400, "pages per pass"),
        (build_pdf(*[""] * 151), {}, 413, "limit is 150"),
        (build_pdf("") + bytes(2**20), {}, 413, "delete some"),
    ],
    ids=range(6),
)
def test_unreadable_or_oversized_submission_is_rejected_without_creating_a_job(
    client, file, fields, expected_status, expected_message
):
    initial_jobs = client.get("/jobs").json()
    response = client.post("/jobs", files={"file": file}, data=fields)
    assert response.status_code == expected_status
    assert expected_message in response.text
    assert client.get("/jobs").json() == initial_jobs


def test_submission_to_full_disk_returns_503(client, monkeypatch):
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**20))
    response = client.post("/jobs", files={"file": build_pdf("")})
    assert (response.status_code, response.json()["error"]["type"]) == (503, "disk_error")
    assert "is full" in response.text


def test_page_with_backend_error_is_attempted_at_most_three_times(client, backend):
    attempted_texts = []
    failure_counts = {"Once": 1, "Always": 99}

    async def fail_first_attempts(request):
        text = request.draft_text_layers[0][0].text
        attempted_texts.append(text)
        if attempted_texts.count(text) <= failure_counts.get(text, 0):
            raise BackendError("The engine died.")
        return await transcribe_text_lines(request)

    backend.script = fail_first_attempts
    job = wait_for_job_end(client, submit_job(client, build_pdf("Never", "Once", "Always")))
    result = client.get(f"/jobs/{job['id']}/result")
    assert [page["status"] for page in result.json()["pages"]] == ["ok", "ok", "failed"]
    assert [attempted_texts.count(text) for text in ("Never", "Once", "Always")] == [1, 2, 3]
    assert result.headers["longread-failed-pages"] == "1"


def test_password_is_encrypted_until_job_ends_and_expired_job_is_erased(granite_processor, tmp_path):
    release_event = threading.Event()
    password = "sésame ouvre"
    data_directory = tmp_path / "data"
    scan = pymupdf.open(stream=build_colored_pdf(scanned=True)).tobytes(
        encryption=pymupdf.PDF_ENCRYPT_AES_256, user_pw=password
    )

    async def transcribe_after_release(request):
        await wait_until(release_event.is_set)
        return transcribe_by_color(request)

    def read_database_bytes():
        return b"".join(path.read_bytes() for path in data_directory.glob("jobs/jobs.sqlite*"))

    backend = ScriptedBackend(granite_processor, transcribe_after_release)
    with start_live_server(backend.model, data_dir=str(data_directory), keep_jobs_hours=2) as server:
        job = submit_job(server.http_client, scan, password=password, format="pdf")
        assert password.encode() not in read_database_bytes()
        assert FERNET_TOKEN_PREFIX in read_database_bytes()
        release_event.set()
        job = wait_for_job_end(server.http_client, job)
        path = f"/jobs/{job['id']}"
        assert job["expires_at"] - job["ended_at"] == 7200
        result = pymupdf.open(stream=server.http_client.get(f"{path}/result").content)
        assert result.authenticate(password) > 0
        assert "harbour" in result[0].get_text()
        image_path = f"{path}/pages/1/image"
        assert server.http_client.get(image_path).status_code == 422
        assert server.http_client.get(image_path, headers={"Longread-Password": quote(password)}).status_code == 200
        assert FERNET_TOKEN_PREFIX not in read_database_bytes()
        assert b"harbour" in read_database_bytes()
        # Simulate two hours passing.
        with closing(sqlite3.connect(data_directory / "jobs/jobs.sqlite")) as database, database:
            database.execute("UPDATE longread_jobs SET expires = expires - 7200")
        server.wait_until(
            lambda: server.http_client.get(path).status_code == 404 and b"harbour" not in read_database_bytes()
        )
    private_paths = (data_directory, data_directory / "jobs", data_directory / "jobs/secret")
    assert [stat.S_IMODE(path.stat().st_mode) for path in private_paths] == [0o700, 0o700, 0o600]
    assert sum(path.stat().st_size for path in data_directory.rglob("*") if path.is_file()) < 100_000


def test_shutdown_interrupts_job_and_next_server_resumes_it(granite_processor, tmp_path):
    release_event = threading.Event()
    backend = ScriptedBackend(granite_processor, create_blocking_script("Second", release_event))
    with start_live_server(backend.model, data_dir=str(tmp_path)) as server:
        job = submit_job(server.http_client, build_pdf("First", "Second", password="p"), password="p")
        events = iter_job_events(server.http_client, f"/jobs/{job['id']}")
        next(data for event_name, _, data in events if event_name == "page")
        server.wait_until(lambda: backend.running_count)
        server.stop_server()
        assert "shutting down" in json.dumps([*events][-1])
    release_event.set()
    with start_live_server(backend.model, data_dir=str(tmp_path)) as server:
        assert (wait_for_job_end(server.http_client, job)["pages_done"], backend.call_count) == (2, 3)
