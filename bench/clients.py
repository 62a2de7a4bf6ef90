"""An HTTP client for each route that reads a document, and a parser for its responses."""

import base64
import io
import json

import aiohttp

ROUTES = "ocr", "ocr-stream", "mistral", "chat", "chat-stream"


def post_document(session, route, pdf_bytes):
    """Return the aiohttp request context that posts `pdf_bytes` to `route`, which is one of `ROUTES`."""
    api_name, _, stream_suffix = route.partition("-")
    is_streaming = bool(stream_suffix)
    data_url = f"data:application/pdf;base64,{base64.b64encode(pdf_bytes).decode()}"
    if api_name == "ocr":
        form = aiohttp.FormData({"stream": str(is_streaming)})
        form.add_field("file", io.BytesIO(pdf_bytes), filename="file")
        return session.post("/ocr", data=form)
    if api_name == "mistral":
        return session.post("/v1/ocr", json={"document": {"document_url": data_url}})
    message = {"role": "user", "content": [{"type": "file", "file": {"file_data": data_url}}]}
    return session.post("/v1/chat/completions", json={"messages": [message], "stream": is_streaming})


def parse_response_text(route, body):
    """Return a list of each page's Markdown, or a chat route's content. Assert that a streamed `body` is complete."""
    payloads = [line.removeprefix("data: ") for line in body.split("\n") if line.startswith("data: ")]
    *events, last_payload = payloads or [body]
    match route:
        case "ocr" | "mistral":
            return [page["markdown"] for page in json.loads(last_payload)["pages"]]
        case "ocr-stream":
            assert "usage" in json.loads(last_payload)
            return [json.loads(event)["markdown"] for event in events]
        case "chat":
            return json.loads(last_payload)["choices"][0]["message"]["content"]
    assert last_payload == "[DONE]"
    return "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)
