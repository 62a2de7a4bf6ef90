"""The `ModelProcessor` of DAN."""

import math
from collections.abc import Sequence
from statistics import fmean

from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import Size
from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.dan.image_processor import MAX_IMAGE_SIZE, DanImageProcessor, count_image_tokens
from longread_backends.models.dan.tags import DecodedSymbol, repair_tags, select_grammar, split_region_segments
from longread_backends.models.plain_markup import PlainMarkup
from longread_backends.models.processor import ModelProcessor, PromptMessage
from longread_backends.protocol.errors import UnsupportedTaskError

TOKENIZER_FILENAME = "tokenizer.json"

_LAYOUT_TAG_PATTERN = "[Ⓐ-ⓩ]"


class DanProcessor(ModelProcessor):
    """Prompts and layout tag parsing for DAN. Each request must have exactly one image and no text."""

    name = "DAN"
    supports_bboxes = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.read_json("config.json")
        self.tokenizer = checkpoint.load_tokenizer(TOKENIZER_FILENAME)
        # The charset is followed by `<end>`, `<start>` and `<pad>`.
        self._eos_token_id, self._bos_token_id, self._image_token_id = range(config["symbols"], config["symbols"] + 3)
        self._grammar = select_grammar(self.tokenizer.get_vocab())
        self.image_processor = DanImageProcessor()
        self.markup = PlainMarkup(_LAYOUT_TAG_PATTERN, "\n")
        self.stop_token_ids = frozenset({self._eos_token_id})
        self.window = config["window"]
        self.max_output_len = config["longest_answer"]
        max_prompt_len = count_image_tokens(*MAX_IMAGE_SIZE) + 1
        self.max_model_len = max_prompt_len + config["longest_answer"]

    def build_chat_prompt(self, messages: Sequence[PromptMessage]) -> tuple[int, ...]:
        """Return one placeholder per image feature, followed by the start token.

        The placeholders' KV slots hold the cross-attention keys and values, which stay cached like any prompt prefix.
        Raise `UnsupportedTaskError` unless `messages` consist of exactly one image.
        """
        parts = [part for message in messages for part in message.parts]
        if len(parts) != 1 or isinstance(parts[0], str):
            raise UnsupportedTaskError("DAN reads one page with each request, and takes no words with it.")
        height, width = parts[0].shape[:2]
        return *[self._image_token_id] * count_image_tokens(width, height), self._bos_token_id

    def parse_output(
        self, token_ids: Sequence[int], logprobs: Sequence[float] = (), image_size: Size | None = None
    ) -> list[Block]:
        """Return a block for each non-blank text between tags. Its confidence is its characters' mean probability."""
        grammar = self._grammar
        probabilities = [*map(math.exp, logprobs or [0] * len(token_ids))]
        symbols = (
            DecodedSymbol(self.tokenizer.decode([token_id]), probability)
            for token_id, probability in zip(token_ids, probabilities, strict=False)
            if token_id < self._eos_token_id
        )
        blocks = []
        for region_tag, segment_symbols in split_region_segments(repair_tags(symbols, grammar).symbols, grammar):
            if text := "".join(symbol.text for symbol in segment_symbols).strip():
                block_type = grammar.block_types.get(region_tag or "", "text")
                confidence = fmean(symbol.probability for symbol in segment_symbols)
                region_name = grammar.region_names.get(region_tag or "")
                blocks.append(Block(block_type, None, text, confidence=confidence, region=region_name))
        return blocks


def load_processor(checkpoint: Checkpoint) -> ModelProcessor:
    return DanProcessor(checkpoint)
