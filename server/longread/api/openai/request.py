"""The request schema of OpenAI's chat completions, with the extensions of vLLM and SGLang."""

import sys
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from longread.api.attachments import AttachmentResolver, ImageUrl
from longread.api.body_parsing import StrictRequestModel
from longread.chat.generation import MAX_PAGES_PER_CHAT
from longread.chat.request import ChatInput, ChatInputMessage
from longread.common.errors import TooLargeError, UsageError
from longread.common.spooling import FileInput
from longread_backends.protocol.generation import NoRepeatNgramParams, SamplingParams

_MAX_LIST_LENGTH = 1000  # For messages, content parts and token IDs.
_MAX_NGRAM_TOKENS = 32_768  # For the n-gram and for its window.


def _to_content_parts(content: object) -> object:
    """Return a string `content` as a list of one text part, and any other value unchanged."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _to_stop_list(stop: object) -> object:
    """Return a string `stop` as a list of one item, and any other value unchanged."""
    return [stop] if isinstance(stop, str) else stop


class _BaseContentPart(StrictRequestModel):
    """The base of the content parts. It ignores the caching hints that clients send to other servers."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset({"prompt_cache_breakpoint", "cache_control", "uuid"})


class TextContentPart(_BaseContentPart):
    """Text in a message or a prediction."""

    type: Literal["text"]
    text: str


class ImageContentPart(_BaseContentPart):
    """An image in a message."""

    type: Literal["image_url"]
    image_url: ImageUrl

    def open_file(self, attachment_resolver: AttachmentResolver) -> FileInput:
        return attachment_resolver.open_url(self.image_url.url)


class FileData(StrictRequestModel):
    """Either a file's content as base64 (`file_data`), or the id of an upload (`file_id`)."""

    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


class FileContentPart(_BaseContentPart):
    """A PDF or an image file in a message."""

    type: Literal["file"]
    file: FileData

    def open_file(self, attachment_resolver: AttachmentResolver) -> FileInput:
        """Open the file. Raise `UsageError` unless exactly one of `file_data` and `file_id` is set."""
        match self.file.file_data, self.file.file_id:
            case str(data), None:
                return attachment_resolver.open_url(data)
            case None, str(file_id):
                return attachment_resolver.open_stored_file(file_id)
        raise UsageError("Invalid file: give either file_data or file_id.")


ChatCompletionContentPart = Annotated[TextContentPart | ImageContentPart | FileContentPart, Field(discriminator="type")]


class ChatCompletionRequestMessage(StrictRequestModel):
    """One message of the conversation. The role `developer` is treated as `system`."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset({"name"})
    no_op_values: ClassVar[Mapping[str, tuple[object, ...]]] = {"annotations": ([],), "tool_calls": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[ChatCompletionContentPart],
        Field(max_length=_MAX_LIST_LENGTH, fail_fast=True),
        BeforeValidator(_to_content_parts),
    ] = Field([])

    def to_chat_input_message(self, attachment_resolver: AttachmentResolver) -> ChatInputMessage:
        """Return the message with its text parts concatenated and its attachments opened."""
        text = "".join(part.text for part in self.content if isinstance(part, TextContentPart))
        files = [part.open_file(attachment_resolver) for part in self.content if not isinstance(part, TextContentPart)]
        return ChatInputMessage("system" if self.role == "developer" else self.role, text, files)


class PredictionContent(StrictRequestModel):
    """The predicted output. It is a source of draft tokens for speculative decoding, and never changes the output."""

    type: Literal["content"] = "content"
    content: Annotated[
        list[TextContentPart], Field(max_length=_MAX_LIST_LENGTH, fail_fast=True), BeforeValidator(_to_content_parts)
    ]


class StreamOptions(StrictRequestModel):
    """With `include_usage`, a stream ends with a chunk that has the token counts."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset({"include_obfuscation"})
    no_op_values: ClassVar[Mapping[str, tuple[object, ...]]] = {"continuous_usage_stats": (False,)}

    include_usage: bool = False


class ImagesConfig(StrictRequestModel):
    """Image preprocessing options. `image_mode` selects one of the model's modes, such as `gundam` or `base`."""

    image_mode: str | None = None


class NoRepeatNgramOptions(StrictRequestModel):
    """Forbids any sequence of `ngram_size` tokens from occurring twice within the last `window_size` tokens."""

    ngram_size: int = Field(ge=0, le=_MAX_NGRAM_TOKENS)
    window_size: int = Field(ge=0, le=_MAX_NGRAM_TOKENS)
    whitelist_token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(
        [], max_length=_MAX_LIST_LENGTH, fail_fast=True
    )

    def to_no_repeat_ngram_params(self) -> NoRepeatNgramParams | None:
        """Return the engine's parameters, or None if `ngram_size` or `window_size` is 0, which disables the rule."""
        if not (self.ngram_size and self.window_size):
            return None
        return NoRepeatNgramParams(self.ngram_size, self.window_size, (), frozenset(self.whitelist_token_ids))


class ChatCompletionRequest(StrictRequestModel):
    """A chat completion request. An unsupported option is rejected, unless its value requests the default."""

    ignored_fields: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "safety_identifier", "service_tier", "parallel_tool_calls"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    no_op_values: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p", "min_tokens", "store", "ignore_eos"), (0,)),
        **dict.fromkeys(("n", "best_of", "repetition_penalty"), (1,)),
        **dict.fromkeys(("tools", "logit_bias", "mm_processor_kwargs", "chat_template_kwargs"), ([], {})),
        **dict.fromkeys(("custom_params", "vllm_xargs"), ({},)),
        "top_k": (-1, 0),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "stop": ("",),
    }

    model: str | None = None
    messages: list[ChatCompletionRequestMessage] = Field(min_length=1, max_length=_MAX_LIST_LENGTH, fail_fast=True)
    max_tokens: int | None = Field(None, gt=0)
    max_completion_tokens: int | None = Field(None, gt=0)
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=16, fail_fast=True),
        BeforeValidator(_to_stop_list),
    ] = Field([])
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    prediction: PredictionContent | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    skip_special_tokens: bool = False
    include_stop_str_in_output: bool = False
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    images_config: ImagesConfig = ImagesConfig()
    custom_params: NoRepeatNgramOptions | None = None
    vllm_xargs: NoRepeatNgramOptions | None = None
    custom_logit_processor: str | None = Field(None, description="Never loaded: `custom_params` states its rule.")

    @model_validator(mode="after")
    def _validate_option_combinations(self) -> Self:
        """Raise `UsageError` for options that contradict each other, or `TooLargeError` for too many attachments."""
        if self.custom_logit_processor and not self.custom_params:
            raise UsageError("Invalid custom_logit_processor: only the n-gram rule of custom_params is supported.")
        if self.custom_params and self.vllm_xargs and self.custom_params != self.vllm_xargs:
            raise UsageError("Invalid vllm_xargs: it disagrees with custom_params.")
        if self.top_logprobs and not self.logprobs:
            raise UsageError("Invalid top_logprobs: it requires logprobs to be true.")
        if self.continue_final_message and self.messages[-1].role != "assistant":
            raise UsageError("Invalid continue_final_message: the last message is not the assistant's.")
        if self.add_generation_prompt == self.continue_final_message:
            raise UsageError("Invalid add_generation_prompt: it must be the opposite of continue_final_message.")
        attachment_count = sum(part.type != "text" for message in self.messages for part in message.content)
        if attachment_count > MAX_PAGES_PER_CHAT:
            raise TooLargeError(
                f"A chat may have at most {MAX_PAGES_PER_CHAT} images and files; this one has {attachment_count}."
            )
        return self

    def to_chat_input(self, attachment_resolver: AttachmentResolver) -> ChatInput:
        """Open the attachments, and return the chat input, whose last message is the start of the model's output."""
        no_repeat_options = self.custom_params or self.vllm_xargs
        sampling_params = SamplingParams(
            self.max_completion_tokens or self.max_tokens or sys.maxsize,
            self.temperature,
            self.top_p,
            self.seed,
            stop_strings=tuple(self.stop),
            no_repeat_ngram=no_repeat_options.to_no_repeat_ngram_params() if no_repeat_options else None,
            top_logprobs=self.top_logprobs,
        )
        messages = [message.to_chat_input_message(attachment_resolver) for message in self.messages]
        return ChatInput(
            messages if self.continue_final_message else [*messages, ChatInputMessage("assistant", "")],
            sampling_params,
            self.images_config.image_mode,
            "".join(part.text for part in self.prediction.content) if self.prediction else "",
            self.skip_special_tokens,
            self.include_stop_str_in_output,
            attachment_resolver.owner,
        )
