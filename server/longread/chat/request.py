"""The input of a chat completion, and its conversion to a generation request."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from longread.common.errors import UsageError
from longread.common.spooling import FileInput
from longread.documents.page_data import RawRenderedPage
from longread_backends.models.image_processor import ImageProcessor
from longread_backends.models.processor import ModelProcessor, PromptMessage
from longread_backends.protocol.errors import UnsupportedTaskError
from longread_backends.protocol.generation import GenerationRequest, Pixels, SamplingParams

_IMAGE_PLACEHOLDER = "<image>"
_MAX_MEAN_CHARACTERS_PER_TOKEN = 32  # An upper bound for any text that could fit a context.


class ChatInputMessage(NamedTuple):
    """One message, with its attached documents and images."""

    role: str
    text: str
    files: Sequence[FileInput] = ()


@dataclass(frozen=True)
class ChatInput:
    """The messages and options of one chat completion, independent of the HTTP API and the command line."""

    messages: Sequence[ChatInputMessage]  # The last is the prefix of the assistant's output, and usually empty.
    sampling_params: SamplingParams  # `max_tokens` may exceed the space that remains in the context.
    image_mode: str | None = None
    prediction_text: str = ""
    skip_special_tokens: bool = False
    include_stop_str_in_output: bool = False
    owner: str = ""  # Identifies the client, and is the cache salt of its requests.

    def select_image_processor(self, processor: ModelProcessor, page_count: int) -> ImageProcessor:
        """Return the image processor of `image_mode`, or the default for a request with `page_count` pages.

        Raise `UsageError` if the model lacks the mode, or the mode does not support several pages.
        """
        default_image_processor = processor.get_image_processor(page_count)
        if self.image_mode is None:
            return default_image_processor
        image_processor = processor.image_modes.get(self.image_mode.strip().lower())
        if image_processor is None:
            mode_names = " and ".join(processor.image_modes) or "no modes"
            raise UsageError(f"Invalid image_mode: {processor.name} has {mode_names}.")
        if page_count > 1 and image_processor != default_image_processor:
            raise UsageError(f"Invalid image_mode: {self.image_mode} takes one image only.")
        return image_processor

    def validate_text_length(self, processor: ModelProcessor) -> None:
        """Raise `UsageError` if the messages or the prediction are too long to be worth tokenizing."""
        character_counts = {
            "messages": sum(len(message.text) for message in self.messages),
            "prediction": len(self.prediction_text),
        }
        for field_name, character_count in character_counts.items():
            if character_count > _MAX_MEAN_CHARACTERS_PER_TOKEN * processor.max_model_len:
                raise UsageError(
                    f"Invalid {field_name}: far longer than the model's context of {processor.max_model_len} tokens."
                )

    def build_generation_request(
        self,
        processor: ModelProcessor,
        pages_by_message: Sequence[Sequence[RawRenderedPage]],
        prediction_token_ids: Sequence[int],
    ) -> GenerationRequest:
        """Return the request for the messages with `pages_by_message`, and `max_tokens` capped to fit the context.

        Raise `UsageError` if the model does not support the prompt, or the prompt fills its context.
        """
        prompt_messages = [
            PromptMessage(message.role, _build_content_parts(message, message_pages))
            for message, message_pages in zip(self.messages, pages_by_message, strict=True)
        ]
        try:
            prompt_token_ids = processor.build_chat_prompt(prompt_messages)
        except UnsupportedTaskError as error:
            raise UsageError(str(error)) from None
        max_output_tokens = processor.get_max_output_tokens(prompt_token_ids)
        if max_output_tokens < 1:
            raise UsageError(
                f"The prompt has {len(prompt_token_ids)} tokens, and the model's context is {processor.max_model_len}."
            )
        max_tokens = min(max_output_tokens, self.sampling_params.max_tokens)
        pages = [page for message_pages in pages_by_message for page in message_pages]
        return GenerationRequest(
            prompt_token_ids,
            replace(self.sampling_params, max_tokens=max_tokens, stop_token_ids=processor.stop_token_ids),
            tuple(image for page in pages for image in page.images),
            tuple(page.text_layer for page in pages),
            tuple(prediction_token_ids),
            self.owner,
            use_prefix_cache=True,
        )


def _build_content_parts(message: ChatInputMessage, pages: Sequence[RawRenderedPage]) -> list[str | Pixels]:
    """Interleave the text of `message` with the images of `pages`.

    With one `<image>` placeholder for each page, each page replaces its own. Otherwise all images go to the first
    placeholder, or before the text if there is none.
    """
    # Trailing whitespace in a prompt makes a model hallucinate.
    text = message.text if message.role == "assistant" else message.text.rstrip()
    leading_text, *following_texts = text.split(_IMAGE_PLACEHOLDER) if _IMAGE_PLACEHOLDER in text else ["", text]
    parts: list[str | Pixels]
    if len(following_texts) == len(pages):
        parts = [leading_text]
        for page, following_text in zip(pages, following_texts, strict=True):
            parts += [*page.images, following_text]
    else:
        parts = [leading_text, *(image for page in pages for image in page.images), "".join(following_texts)]
    if _IMAGE_PLACEHOLDER in leading_text + "".join(following_texts):
        raise UsageError(f"Invalid messages: one {_IMAGE_PLACEHOLDER} is nested inside another.")
    return [part for part in parts if not isinstance(part, str) or part]
