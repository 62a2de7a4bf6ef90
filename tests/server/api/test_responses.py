"""Tests of the wire format and the cancellation of server-sent event streams."""

import asyncio

from longread.api.responses import EventStreamResponse, encode_sse_event


def test_sse_event_has_lf_separators_and_optional_id_and_name():
    assert encode_sse_event("[DONE]") == b"data: [DONE]\n\n"
    assert encode_sse_event("a\u2028b", "page", "7") == "id: 7\nevent: page\ndata: a\u2028b\n\n".encode()


def test_disconnect_waits_for_asynchronous_cleanup_of_event_generator():
    steps = []
    first_event_sent = asyncio.Event()

    async def generate_events():
        try:
            yield encode_sse_event("first")
            await asyncio.Event().wait()
        finally:
            steps.append("cleanup started")
            await asyncio.sleep(0.01)
            steps.append("cleanup finished")

    async def receive_disconnect():
        await first_event_sent.wait()
        return {"type": "http.disconnect"}

    async def send_message(message):
        if message.get("body"):
            first_event_sent.set()

    response = EventStreamResponse(generate_events(), keep_alive_seconds=60)
    asyncio.run(response({"type": "http", "method": "GET"}, receive_disconnect, send_message))
    assert steps == ["cleanup started", "cleanup finished"]
