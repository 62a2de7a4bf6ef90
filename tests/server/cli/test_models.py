"""KOSMOS-2.5, DocOwl2 and DAN through the command line and the server, on tiny random checkpoints."""

import base64
import json

import openai
import pytest

from bench.servers import SINGLE_THREAD_SERVE_COMMAND, start_longread_server
from bench.sglang_servers import SGLANG_BIN_DIRECTORY
from tests.support.commands import run_cli
from tests.support.fleet import needs_sglang
from tests.support.pdfs import build_pdf

SLOW = pytest.mark.slow
MODELS = ["kosmos", "docowl", "dan"]


def assert_repaired_or_suspect(name, pages, texts):
    """Random weights write nonsense. A model with boxes is repaired from the text layer; the others are suspect."""
    if name == "kosmos":
        assert [[(block["text"], block["source"]) for block in page["blocks"]] for page in pages] == [
            [(text, "text_layer")] for text in texts
        ]
    assert [page["status"] for page in pages] == ["ok" if name == "kosmos" else "suspect"] * len(texts)


def create_completion(server, file, text=None, **options):
    data = f"data:application/pdf;base64,{base64.b64encode(file).decode()}"
    content = [{"type": "file", "file": {"file_data": data}}] if file else []
    if text:
        content.append({"type": "text", "text": text})
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        return client.chat.completions.create(model="", messages=[{"role": "user", "content": content}], **options)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name == "dan" else [SLOW]) for name in MODELS])
def test_cli_reads_with_each_model_family(request, name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (file := tmp_path / "a.pdf").write_bytes(build_pdf("Alpha"))
    status, output, _ = run_cli(
        "ocr", file, "--format=json", "--model", request.getfixturevalue(f"tiny_{name}_checkpoint").name
    )
    result = json.loads(output)
    assert status == 0
    assert_repaired_or_suspect(name, result["pages"], ["Alpha"])
    if name == "dan":
        usage = result["usage"]
        assert (usage["completion_tokens"] > 500, usage["peak_kv_tokens"]) == (True, usage["prompt_tokens"] + 100)


@pytest.mark.parametrize("backend", ["embedded", pytest.param("sglang", marks=[SLOW, needs_sglang])])
@pytest.mark.parametrize("name", [pytest.param(name, marks=[] if name == "docowl" else [SLOW]) for name in MODELS])
def test_server_reads_and_chats_with_each_model_family(request, name, backend):
    program = (
        (*SINGLE_THREAD_SERVE_COMMAND[:2], SGLANG_BIN_DIRECTORY / "python", *SINGLE_THREAD_SERVE_COMMAND[3:])
        if backend == "sglang"
        else SINGLE_THREAD_SERVE_COMMAND
    )
    file = build_pdf("Alpha", "Beta")
    model = request.getfixturevalue(f"tiny_{name}_checkpoint").directory
    with start_longread_server(program=program, model=model, backend=backend, dtype="float32") as server:
        text = {"kosmos": "<md>", "docowl": "Who?", "dan": None}[name]
        length = 150 if name == "dan" else 20
        first, second = (create_completion(server, file, text, max_tokens=length, logprobs=True) for _ in range(2))
        assert (first.usage.completion_tokens, first.choices[0].message) == (length, second.choices[0].message)
        pages = server.http_client.post("/ocr", files={"file": file}).json()["pages"]
        assert_repaired_or_suspect(name, pages, ["Alpha", "Beta"])
        invalid_requests = {
            "kosmos": (b"", "needs one image"),
            "docowl": (build_pdf(*"abcdefghijkl"), "12 pages do not fit"),
        }
        invalid_file, cause = invalid_requests.get(name, (file, "takes no words"))
        with pytest.raises(openai.BadRequestError, match=cause):
            create_completion(server, invalid_file, "Who?")
