"""The `ModelProcessor` of granite-docling."""

from collections.abc import Sequence

from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import Size
from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.granite_docling import doctags
from longread_backends.models.granite_docling.image_processor import GraniteDoclingImageProcessor
from longread_backends.models.granite_docling.markup import DocTagsMarkup
from longread_backends.models.image_processor import ImageProcessor
from longread_backends.models.processor import ModelProcessor, PromptMessage
from longread_backends.protocol.errors import ModelError
from longread_backends.protocol.generation import Pixels, TokenBan
from longread_backends.protocol.markup import OutputMarkup

TOKENIZER_FILENAME = "tokenizer.json"

_OCR_INSTRUCTION = "Convert this page to docling."
_IMAGE_DELIMITER = "<fake_token_around_image>"


class GraniteDoclingProcessor(ModelProcessor):
    """Idefics3 chat prompts and DocTags parsing. Other Idefics3 checkpoints are rejected with `ModelError`."""

    name = "granite-docling-258M"
    supports_int8 = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        hf_config = checkpoint.read_json("config.json")
        self.tokenizer = checkpoint.load_tokenizer(TOKENIZER_FILENAME)
        added_tokens = self.tokenizer.get_added_tokens_decoder()
        self._tags_by_token_id = {token_id: token.content for token_id, token in added_tokens.items()}
        if "<doctag>" not in self._tags_by_token_id.values():
            raise ModelError(f"The model {checkpoint.name} is not granite-docling: its tokenizer has no <doctag>.")
        self._tile_size: int = hf_config["vision_config"]["image_size"]
        tokens_per_side = self._tile_size // hf_config["vision_config"]["patch_size"] // hf_config["scale_factor"]
        self._tile_placeholders = "<image>" * tokens_per_side**2
        longest_edge = checkpoint.read_json("preprocessor_config.json")["size"]["longest_edge"]
        self.image_processor: ImageProcessor = GraniteDoclingImageProcessor(longest_edge, self._tile_size)
        # DocTags are special tokens too, but docling asks to skip special tokens and still expects the DocTags.
        self.skippable_token_ids = frozenset(
            token_id for token_id, tag in self._tags_by_token_id.items() if tag.startswith("<|")
        )
        self.markup: OutputMarkup = DocTagsMarkup()
        self.stop_token_ids = frozenset({hf_config["text_config"]["eos_token_id"]})
        self.max_model_len: int = hf_config["text_config"]["max_position_embeddings"]

    def build_chat_prompt(self, messages: Sequence[PromptMessage]) -> tuple[int, ...]:
        message_texts = []
        for role, parts in messages:
            text = "".join(part if isinstance(part, str) else self._format_image_placeholders(part) for part in parts)
            if parts and not any(isinstance(part, str) for part in parts):
                text += _OCR_INSTRUCTION
            message_texts.append(f"<|start_of_role|>{role}<|end_of_role|>{text}")
        return tuple(self.tokenizer.encode("<|end_of_text|>\n".join(message_texts), add_special_tokens=False).ids)

    def _format_image_placeholders(self, image: Pixels) -> str:
        """Return the prompt text for `image`: placeholders for each tile, row by row, then for the global image."""
        rows, columns = (range(1, side // self._tile_size + 1) for side in image.shape[:2])
        lines = (
            "".join(f"{_IMAGE_DELIMITER}<row_{row}_col_{column}>{self._tile_placeholders}" for column in columns)
            for row in rows
        )
        return "\n".join(lines) + f"\n\n{_IMAGE_DELIMITER}<global-img>{self._tile_placeholders}{_IMAGE_DELIMITER}"

    def get_token_bans(self, *, allow_leading_figure: bool) -> tuple[TokenBan, ...]:
        figure_tags = [] if allow_leading_figure else ["<picture>", "<chart>"]
        banned_texts_by_label = {"otsl": ["</otsl>", "<caption>"], None: ["\n", "</doctag>", *figure_tags]}
        return tuple(
            TokenBan(label, self.tokenizer.encode(text).ids[0])
            for label, texts in banned_texts_by_label.items()
            for text in texts
        )

    def parse_output(
        self, token_ids: Sequence[int], logprobs: Sequence[float] = (), image_size: Size | None = None
    ) -> list[Block]:
        return doctags.parse_blocks(doctags.split_at_tags(token_ids, self._tags_by_token_id, self.tokenizer))


def load_processor(checkpoint: Checkpoint) -> ModelProcessor:
    return GraniteDoclingProcessor(checkpoint)
