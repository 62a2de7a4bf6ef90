"""Serialize a chat generation as an OpenAI chat completion, or as a stream of completion chunks."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from tokenizers.pre_tokenizers import ByteLevel

from longread.api.openai.request import ChatCompletionRequest
from longread.chat.generation import ChatDelta, ChatGeneration, ChatTokenLogprob
from longread.exporters.json import JsonObject
from longread.runtime.services import LoadedModel

_MIN_LOGPROB = -9999.0  # OpenAI's substitute for negative infinity.
# Byte-level BPE maps each printable byte to the same code point, and the others, in order, to code points from 256.
_BYTE_LEVEL_ALPHABET = sorted(ByteLevel.alphabet())
_PRINTABLE_BYTES = [ord(character) for character in _BYTE_LEVEL_ALPHABET if ord(character) < 256]
_NONPRINTABLE_BYTES = sorted({*range(256)} - {*_PRINTABLE_BYTES})
_BYTE_BY_CHARACTER = dict(zip(_BYTE_LEVEL_ALPHABET, [*_PRINTABLE_BYTES, *_NONPRINTABLE_BYTES], strict=True))


class ChatCompletionSerializer:
    """Builds the JSON objects of the response to one chat completion request."""

    def __init__(self, model: LoadedModel, request: ChatCompletionRequest, chat_generation: ChatGeneration) -> None:
        self._tokenizer = model.processor.tokenizer
        self._request = request
        self._generation = chat_generation
        completion_id = f"chatcmpl-{secrets.token_hex(12)}"
        self._common_fields = {"id": completion_id, "created": int(time.time()), "model": model.name}

    def build_response(self, deltas: Sequence[ChatDelta]) -> JsonObject:
        """Return the `chat.completion` object, given all the `deltas` of the finished generation."""
        message = {"role": "assistant", "content": "".join(delta.text for delta in deltas), "refusal": None}
        logprobs = self._build_logprobs([token_logprob for delta in deltas for token_logprob in delta.token_logprobs])
        choice = {"index": 0, "message": message, "logprobs": logprobs, **self._build_finish_fields()}
        return self._common_fields | {"object": "chat.completion", "choices": [choice], "usage": self._build_usage()}

    async def stream_chunks(self) -> AsyncIterator[JsonObject]:
        """Run the generation, and yield its `chat.completion.chunk` objects.

        The role chunk is delayed until the first delta, so that a request that cannot start gets an HTTP error status.
        """
        include_usage = self._request.stream_options.include_usage
        chunk_fields: JsonObject = self._common_fields | {"object": "chat.completion.chunk"}
        if include_usage:
            chunk_fields["usage"] = None

        def build_chunk(delta: JsonObject, **choice_fields: Any) -> JsonObject:
            choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None} | choice_fields
            return chunk_fields | {"choices": [choice]}

        has_sent_role = False
        async for text, token_logprobs in self._generation:
            if not has_sent_role:
                has_sent_role = True
                yield build_chunk({"role": "assistant", "content": ""})
            if text or (token_logprobs and self._request.logprobs):
                yield build_chunk({"content": text}, logprobs=self._build_logprobs(token_logprobs))
        yield build_chunk({}, **self._build_finish_fields())
        if include_usage:
            yield chunk_fields | {"choices": [], "usage": self._build_usage()}

    def _build_finish_fields(self) -> JsonObject:
        """Return a choice's `finish_reason` and `stop_reason`.

        OpenAI has no finish reason for a repetition loop, so a loop is reported as "length": the output is truncated.
        """
        finish_reason = self._generation.finish_reason
        stop_reason = "loop" if finish_reason == "loop" else self._generation.matched_stop_text
        return {"finish_reason": "stop" if finish_reason == "stop" else "length", "stop_reason": stop_reason}

    def _build_usage(self) -> JsonObject:
        usage = self._generation.usage
        prediction_token_ids = self._generation.prediction_token_ids
        accepted_token_count = self._generation.accepted_prediction_token_count
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted_token_count,
                "rejected_prediction_tokens": len(prediction_token_ids) - accepted_token_count,
            },
            "forward_passes": usage.forward_passes,
            "peak_kv_tokens": usage.peak_kv_tokens,
        }

    def _build_logprobs(self, token_logprobs: Sequence[ChatTokenLogprob]) -> JsonObject | None:
        """Return a choice's `logprobs` object for `token_logprobs`, or None if the request did not ask for it."""
        if not self._request.logprobs:
            return None
        content = [
            self._serialize_token(token_id, logprob)
            | {"top_logprobs": [self._serialize_token(*candidate) for candidate in top_logprobs]}
            for token_id, logprob, top_logprobs in token_logprobs
        ]
        return {"content": content, "refusal": None}

    def _serialize_token(self, token_id: int, logprob: float) -> JsonObject:
        """Return the text, `logprob` and raw bytes of `token_id`. The bytes may be part of a UTF-8 sequence."""
        text = self._tokenizer.decode([token_id], skip_special_tokens=False)
        vocabulary_entry = self._tokenizer.id_to_token(token_id) or ""
        if "\ufffd" not in text or "\ufffd" in vocabulary_entry:
            token_bytes = text.encode()
        elif vocabulary_entry.startswith("<0x"):  # A SentencePiece byte-fallback token, such as <0xE9>.
            token_bytes = bytes.fromhex(vocabulary_entry[3:5])
        else:  # A byte-level BPE token that splits a character.
            token_bytes = bytes(map(_BYTE_BY_CHARACTER.__getitem__, vocabulary_entry))
        return {"token": text, "logprob": max(logprob, _MIN_LOGPROB), "bytes": [*token_bytes]}
