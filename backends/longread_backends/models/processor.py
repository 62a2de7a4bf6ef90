"""The interface to a model's prompts, limits and output format. This module must not import torch."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

from tokenizers import Tokenizer

from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import Size
from longread_backends.models.image_processor import ImageProcessor
from longread_backends.protocol.generation import NoRepeatNgramParams, Pixels, TokenBan
from longread_backends.protocol.markup import OutputMarkup


class MultiPageConfig(NamedTuple):
    """The preprocessing and parsing that a model uses when one request has several pages."""

    image_processor: ImageProcessor
    prompt_tokens_per_page: int
    # Parses one page's output. It takes text and not token IDs, because a page break may share a token with that text.
    parse_page_text: Callable[[str], list[Block]]


class PromptMessage(NamedTuple):
    """One chat message, whose `parts` are text and preprocessed images."""

    role: str
    parts: Sequence[str | Pixels]


class ModelProcessor(Protocol):
    """Everything that the document pipeline and the scheduler need from a model, apart from its weights."""

    name: str  # The published model name, which does not depend on the checkpoint's path.
    tokenizer: Tokenizer
    markup: OutputMarkup
    image_processor: ImageProcessor  # For single-page requests.
    multi_page_config: MultiPageConfig | None = None
    image_modes: Mapping[str, ImageProcessor] = MappingProxyType({})  # Keyed by the mode names that clients send.
    stop_token_ids: frozenset[int]
    skippable_token_ids: frozenset[int] = frozenset()  # Special tokens that a client may ask to omit from the output.
    max_model_len: int  # Prompt plus output, in tokens.
    max_output_len: int | None = None  # In tokens; None if only `max_model_len` limits the output.
    window: int | None = None  # The sliding window size used in training, in tokens.
    prompt_tokens_per_page: int | None = None  # None if a prompt has no fixed cost per additional page.
    supports_bboxes: bool = True  # Parsed blocks have bounding boxes.
    supports_questions: bool = False  # The model answers free-form questions in addition to OCR.
    supports_int8: bool = False  # Accuracy was measured with int8 quantization and is no worse.

    def get_image_processor(self, page_count: int) -> ImageProcessor:
        """Return the image processor for a request with `page_count` pages."""
        if self.multi_page_config and page_count > 1:
            return self.multi_page_config.image_processor
        return self.image_processor

    def get_max_output_tokens(self, prompt_token_ids: Sequence[int]) -> int:
        """Return `max_model_len` minus the prompt length, capped at `max_output_len`."""
        return min(self.max_model_len - len(prompt_token_ids), self.max_output_len or self.max_model_len)

    def build_ocr_prompt(self, images: Sequence[Pixels]) -> tuple[int, ...]:
        """Return the token IDs of the default OCR prompt for `images`, with one placeholder per image token."""
        return self.build_chat_prompt([PromptMessage("user", images), PromptMessage("assistant", ())])

    def build_chat_prompt(self, messages: Sequence[PromptMessage]) -> tuple[int, ...]:
        """Return the token IDs of a prompt that continues the last of `messages`, which must be the assistant's.

        A message that has only images gets the model's default OCR instruction. Raise `UnsupportedTaskError` if the
        model cannot handle `messages`.
        """

    def get_no_repeat_ngram_params(self, page_count: int) -> NoRepeatNgramParams | None:
        """Return the no-repeat n-gram parameters that upstream uses for `page_count` pages, or None if it uses none."""
        return None

    def get_token_bans(self, *, allow_leading_figure: bool) -> tuple[TokenBan, ...]:
        """Return the bans that prevent an empty output and an empty table.

        Unless `allow_leading_figure`, also ban a figure as the first block, if the model's tokens make that possible.
        """
        return ()

    def parse_output(
        self, token_ids: Sequence[int], logprobs: Sequence[float] = (), image_size: Size | None = None
    ) -> list[Block]:
        """Parse one page's output `token_ids` into blocks. Malformed output is accepted, and its text is preserved.

        `logprobs` has one entry per token or is empty. `image_size` is the input image's (width, height) in pixels.
        """
