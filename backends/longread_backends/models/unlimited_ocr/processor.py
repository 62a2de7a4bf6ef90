"""The `ModelProcessor` of Unlimited-OCR."""

from collections.abc import Mapping, Sequence

from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import Size
from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.image_processor import ImageProcessor
from longread_backends.models.processor import ModelProcessor, MultiPageConfig, PromptMessage
from longread_backends.models.unlimited_ocr import config, grammar
from longread_backends.models.unlimited_ocr.image_processor import (
    BASE_TOKEN_COUNT,
    UnlimitedOcrImageProcessor,
    count_image_tokens,
    is_base_image,
)
from longread_backends.models.unlimited_ocr.markup import UnlimitedOcrMarkup
from longread_backends.protocol.generation import NoRepeatNgramParams, TokenBan
from longread_backends.protocol.markup import OutputMarkup

TOKENIZER_FILENAME = "tokenizer.json"

# Keep these exact: after a trailing space, the model hallucinates a date and omits the first marker.
_SINGLE_PAGE_INSTRUCTION = "document parsing."
_MULTI_PAGE_INSTRUCTION = "Multi page parsing."

# Upstream's no-repeat n-gram parameters, in tokens.
_NO_REPEAT_NGRAM_SIZE = 35
_SINGLE_PAGE_NO_REPEAT_WINDOW_SIZE = 128
_MULTI_PAGE_NO_REPEAT_WINDOW_SIZE = 1024


class UnlimitedOcrProcessor(ModelProcessor):
    """Prompts and output parsing for Unlimited-OCR. A single page uses gundam mode, and a page group base mode."""

    name = "Unlimited-OCR"
    prompt_tokens_per_page = BASE_TOKEN_COUNT
    image_processor: ImageProcessor = UnlimitedOcrImageProcessor(use_tiles=True)

    def __init__(self, checkpoint: Checkpoint) -> None:
        hf_config = checkpoint.read_json("config.json")
        text_config = config.parse_text_config(hf_config)
        self.tokenizer = checkpoint.load_tokenizer(TOKENIZER_FILENAME)
        self._eos_token: str = self.tokenizer.decode([text_config["eos_token_id"]], skip_special_tokens=False)
        self.markup: OutputMarkup = UnlimitedOcrMarkup(self._eos_token)
        self.multi_page_config: MultiPageConfig | None = MultiPageConfig(
            UnlimitedOcrImageProcessor(use_tiles=False), BASE_TOKEN_COUNT, self._parse_page_text
        )
        self.stop_token_ids = frozenset({text_config["eos_token_id"]})
        self.image_modes: Mapping[str, ImageProcessor] = {
            "gundam": UnlimitedOcrImageProcessor(use_tiles=True),
            "base": UnlimitedOcrImageProcessor(use_tiles=False),
        }
        added_tokens = self.tokenizer.get_added_tokens_decoder()
        self.skippable_token_ids = frozenset(token_id for token_id, token in added_tokens.items() if token.special)
        self.max_model_len: int = text_config["max_position_embeddings"]
        self.window: int | None = text_config["sliding_window"]
        self._bos_token_id: int = text_config["bos_token_id"]
        self._image_token_id = config.get_image_token_id(hf_config)

    def build_chat_prompt(self, messages: Sequence[PromptMessage]) -> tuple[int, ...]:
        """Concatenate the parts of `messages`. Roles are ignored, because the model has no chat template."""
        prompt_token_ids = [self._bos_token_id]
        for _, parts in messages:
            images = [part for part in parts if not isinstance(part, str)]
            page_count = sum(map(is_base_image, images))
            instruction = _MULTI_PAGE_INSTRUCTION if page_count > 1 else _SINGLE_PAGE_INSTRUCTION
            has_only_images = len(images) == len(parts) > 0
            for part in [*parts, instruction] if has_only_images else parts:
                if isinstance(part, str):
                    prompt_token_ids += self.tokenizer.encode(part, add_special_tokens=False).ids
                else:
                    prompt_token_ids += [self._image_token_id] * count_image_tokens(part)
        return tuple(prompt_token_ids)

    def get_no_repeat_ngram_params(self, page_count: int) -> NoRepeatNgramParams:
        window_size = _MULTI_PAGE_NO_REPEAT_WINDOW_SIZE if page_count > 1 else _SINGLE_PAGE_NO_REPEAT_WINDOW_SIZE
        return NoRepeatNgramParams(_NO_REPEAT_NGRAM_SIZE, window_size)

    def get_token_bans(self, *, allow_leading_figure: bool) -> tuple[TokenBan, ...]:
        (eos_token_id,) = self.stop_token_ids
        (newline_token_id,) = self.tokenizer.encode("\n", add_special_tokens=False).ids
        return TokenBan(None, eos_token_id), TokenBan("table", eos_token_id), TokenBan("table", newline_token_id)

    def parse_output(
        self, token_ids: Sequence[int], logprobs: Sequence[float] = (), image_size: Size | None = None
    ) -> list[Block]:
        return self._parse_page_text(self.tokenizer.decode(token_ids, skip_special_tokens=False))

    def _parse_page_text(self, text: str) -> list[Block]:
        return grammar.parse_blocks(text.replace(self._eos_token, ""))


def load_processor(checkpoint: Checkpoint) -> ModelProcessor:
    return UnlimitedOcrProcessor(checkpoint)
