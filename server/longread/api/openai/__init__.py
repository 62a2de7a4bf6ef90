"""The /v1/chat/completions and /v1/models routes, compatible with OpenAI's API."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from longread.api.attachments import AttachmentResolver
from longread.api.authentication import AuthenticatedOwner
from longread.api.body_parsing import BoundedBodyRoute, check_model_name
from longread.api.file_store import FileStore
from longread.api.openai.completion import ChatCompletionSerializer
from longread.api.openai.request import ChatCompletionRequest
from longread.api.responses import DeferredResponse, EventStreamResponse, encode_sse_event
from longread.chat.generation import ChatGeneration
from longread.exporters.json import to_json
from longread.reader.async_reader import AsyncReader
from longread.runtime.services import LoadedModel


def create_openai_router(
    model: LoadedModel, reader: AsyncReader, file_store: FileStore, keep_alive_seconds: float
) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"], route_class=BoundedBodyRoute)
    model_card = _build_model_card(model)

    @asynccontextmanager
    async def open_generation(body: ChatCompletionRequest, owner: str) -> AsyncIterator[ChatGeneration]:
        """Yield the generation for `body`, and keep its attachments open until the context exits."""
        with ExitStack() as exit_stack:
            chat_input = body.to_chat_input(AttachmentResolver(file_store, owner, exit_stack))
            async with reader.open_chat(chat_input) as generation:
                yield generation

    async def generate_response(body: ChatCompletionRequest, owner: str) -> Response:
        async with open_generation(body, owner) as generation:
            deltas = [delta async for delta in generation]
        content = await reader.offload(
            lambda: to_json(ChatCompletionSerializer(model, body, generation).build_response(deltas))
        )
        return Response(content, media_type="application/json")

    async def generate_events(body: ChatCompletionRequest, owner: str) -> AsyncGenerator[bytes, None]:
        async with open_generation(body, owner) as generation:
            async for chunk in ChatCompletionSerializer(model, body, generation).stream_chunks():
                yield encode_sse_event(to_json(chunk))
        yield encode_sse_event("[DONE]")

    @router.post("/chat/completions")
    async def create_chat_completion(body: ChatCompletionRequest, owner: AuthenticatedOwner) -> Response:
        """Return the model's raw output, with its markup. It is not checked or repaired."""
        check_model_name(body.model, model)
        if body.stream:
            return EventStreamResponse(generate_events(body, owner), keep_alive_seconds)
        return DeferredResponse(partial(generate_response, body, owner))

    @router.get("/models")
    async def list_models(_: AuthenticatedOwner) -> dict[str, Any]:
        """List the one model that this server runs."""
        return {"object": "list", "data": [model_card]}

    @router.get("/models/{name:path}")
    async def get_model(name: str, _: AuthenticatedOwner) -> dict[str, Any]:
        """Describe the served model. The status is 404 if `name` refers to another model."""
        check_model_name(name, model)
        return model_card

    return router


def _build_model_card(model: LoadedModel) -> dict[str, Any]:
    """Return OpenAI's object for `model`, with vLLM's `max_model_len` and Mistral's `type` and `capabilities`."""
    return {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "longread",
        "max_model_len": model.processor.max_model_len,
        "type": "base",
        "capabilities": {"ocr": True},
    }
