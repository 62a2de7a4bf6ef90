"""The `ModelProcessor` of DocOwl2."""

from collections.abc import Sequence

from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import Size
from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.docowl import config
from longread_backends.models.docowl.image_processor import DocOwlImageProcessor
from longread_backends.models.docowl.tokenizer import load_sentencepiece_tokenizer
from longread_backends.models.plain_markup import PlainMarkup
from longread_backends.models.processor import ModelProcessor, PromptMessage

TOKENIZER_FILENAME = "tokenizer.model"

_TRANSCRIPTION_TAG_PATTERN = r"</?(?:doc|ocr)>"  # The model encloses transcribed text in these tags.


class DocOwlProcessor(ModelProcessor):
    """Multi-page chat prompts and plain text parsing for DocOwl2."""

    name = "DocOwl2"
    supports_bboxes = False
    supports_questions = True
    max_output_len = 1024  # Each request reserves KV cache for this many tokens, at 0.5 MB per token.

    def __init__(self, checkpoint: Checkpoint) -> None:
        model_config = config.load_config(checkpoint)
        self.tokenizer = load_sentencepiece_tokenizer(checkpoint.fetch_file(TOKENIZER_FILENAME))
        self.image_processor = DocOwlImageProcessor(model_config.vision_config["image_size"])
        self.markup = PlainMarkup(_TRANSCRIPTION_TAG_PATTERN, " ")
        self.stop_token_ids = frozenset({config.EOS_TOKEN_ID})
        self.max_model_len = model_config.text_config["max_position_embeddings"]
        self._page_token_ids = [config.IMAGE_TOKEN_ID] * model_config.image_tokens_per_page
        self.prompt_tokens_per_page = model_config.image_tokens_per_page + len(self._encode_segment("<img 1>"))

    def build_chat_prompt(self, messages: Sequence[PromptMessage]) -> tuple[int, ...]:
        """Return the prompt for `messages`, in which each pair of images is one page, numbered across all messages.

        The text segments between pages are tokenized separately, as in training.
        """
        prompt_token_ids = [config.BOS_TOKEN_ID]
        pending_text = ""
        image_count = 0
        for message_index, (role, parts) in enumerate(messages):
            if role == "assistant":
                pending_text += "ASSISTANT:" + "".join(f" {part.lstrip()}" for part in parts if isinstance(part, str))
                if message_index < len(messages) - 1:
                    prompt_token_ids += [*self._encode_segment(pending_text), config.EOS_TOKEN_ID]
                    pending_text = ""
                continue
            first_page_number = image_count // 2 + 1
            if role == "user":
                pending_text += "USER: "
            for part in parts:
                if isinstance(part, str):
                    pending_text += part
                    continue
                image_count += 1
                if image_count % 2:  # The first image of a page.
                    prompt_token_ids += self._encode_segment(f"{pending_text}<img {image_count // 2 + 1}>")
                    prompt_token_ids += self._page_token_ids
                    pending_text = ""
            if parts and not any(isinstance(part, str) for part in parts):
                page_numbers = range(first_page_number, image_count // 2 + 1)
                pending_text += f"Recognize texts in {' and '.join(f'image {number}' for number in page_numbers)}."
            pending_text += " "
        return *prompt_token_ids, *self._encode_segment(pending_text)

    def _encode_segment(self, text: str) -> list[int]:
        """Tokenize `text` with the leading space that SentencePiece would add."""
        token_ids: list[int] = self.tokenizer.encode(f" {text}").ids
        return token_ids

    def parse_output(
        self, token_ids: Sequence[int], logprobs: Sequence[float] = (), image_size: Size | None = None
    ) -> list[Block]:
        text_token_ids = [token_id for token_id in token_ids if token_id > config.EOS_TOKEN_ID]
        paragraphs = self.markup.strip_markup(self.tokenizer.decode(text_token_ids)).split("\n\n")
        return [Block("text", None, " ".join(paragraph.split())) for paragraph in paragraphs if paragraph.strip()]


def load_processor(checkpoint: Checkpoint) -> ModelProcessor:
    return DocOwlProcessor(checkpoint)
