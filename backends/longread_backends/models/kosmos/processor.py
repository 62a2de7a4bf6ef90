"""The `ModelProcessor` of KOSMOS-2.5."""

import re
from collections.abc import Sequence

from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import Size
from longread_backends.models.checkpoint import Checkpoint
from longread_backends.models.kosmos import config, lines
from longread_backends.models.kosmos.image_processor import KosmosImageProcessor
from longread_backends.models.kosmos.markup import KosmosMarkup
from longread_backends.models.processor import ModelProcessor, PromptMessage
from longread_backends.protocol.errors import ModelError, UnsupportedTaskError

TOKENIZER_FILENAME = "tokenizer.json"

_TAG_PATTERN = re.compile(r"</?(?:s|image|bbox|chunk)>|<(?:pad|unk|mask|ocr|md|[xy]_\d+)>")
_TASK_TAGS = "<ocr>", "<md>"
_REQUIRED_TAGS = (*_TASK_TAGS, "<image>", "</image>", "<bbox>", "<x_0>")
_DEFAULT_SYSTEM_PROMPT = (  # From the chat checkpoint's template.
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
# `max_model_len` divided by `max_position_embeddings`. It exceeds 1 because upstream's script requests 4,000 tokens.
_MAX_MODEL_LEN_RATIO = 1.5


class KosmosProcessor(ModelProcessor):
    """Task and chat prompts, and line parsing, for KOSMOS-2.5. Each request must have exactly one image."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        model_config = config.load_config(checkpoint)
        self.tokenizer = checkpoint.load_tokenizer(TOKENIZER_FILENAME)
        added_tokens = self.tokenizer.get_added_tokens_decoder()
        self._tags_by_token_id = {
            token_id: token.content for token_id, token in added_tokens.items() if _TAG_PATTERN.fullmatch(token.content)
        }
        self._tags_by_token_id[config.EOS_TOKEN_ID] = "</s>"
        self._token_ids_by_tag = {tag: token_id for token_id, tag in self._tags_by_token_id.items()}
        if missing_tags := [tag for tag in _REQUIRED_TAGS if tag not in self._token_ids_by_tag]:
            raise ModelError(f"The tokenizer of the model {checkpoint.name} lacks the token {missing_tags[0]}.")
        self.supports_questions = _is_chat_checkpoint(checkpoint)
        self.name = "kosmos-2.5-chat" if self.supports_questions else "kosmos-2.5"
        image_processor = KosmosImageProcessor(model_config.vision_config["max_num_patches"])
        self.image_processor = image_processor
        self.markup = KosmosMarkup(image_processor)
        self.stop_token_ids = frozenset({config.EOS_TOKEN_ID})
        self.max_model_len = int(model_config.text_config["max_position_embeddings"] * _MAX_MODEL_LEN_RATIO)
        # The `<image>` and `</image>` delimiters also count as image tokens.
        self._image_token_ids = [self._token_ids_by_tag["<image>"]] * (model_config.latent_query_count + 2)

    def build_chat_prompt(self, messages: Sequence[PromptMessage]) -> tuple[int, ...]:
        """Return a task prompt if the last user text is empty (`<ocr>`) or starts with a task tag, else a chat prompt.

        Raise `UnsupportedTaskError` unless there is exactly one image, or if a question goes to the base checkpoint.
        """
        if sum(not isinstance(part, str) for _, parts in messages for part in parts) != 1:
            raise UnsupportedTaskError(f"{self.name} needs one image or page with each request.")
        conversation = [(role, "".join(part for part in parts if isinstance(part, str))) for role, parts in messages]
        *history, (_, assistant_prefix) = conversation
        user_text = history[-1][1].strip() if history else ""
        task_tag = next(filter(user_text.startswith, _TASK_TAGS), None) if user_text else "<ocr>"
        if task_tag:
            text = user_text.removeprefix(task_tag) + assistant_prefix
        elif self.supports_questions:
            task_tag = "<md>"
            text = _apply_chat_template(conversation)
        else:
            raise UnsupportedTaskError(
                "kosmos-2.5 takes only <ocr> and <md>; questions need its checkpoint with chat in its name."
            )
        task_token_id = self._token_ids_by_tag[task_tag]
        return config.BOS_TOKEN_ID, *self._image_token_ids, task_token_id, *self._encode_literal_text(text)

    def _encode_literal_text(self, text: str) -> list[int]:
        """Tokenize `text` without producing tag tokens, by splitting it after each `<` if it contains a tag."""
        parts = re.split(r"(?<=<)", text) if _TAG_PATTERN.search(text) else [text]
        return [token_id for part in parts for token_id in self.tokenizer.encode(part, add_special_tokens=False).ids]

    def parse_output(
        self, token_ids: Sequence[int], logprobs: Sequence[float] = (), image_size: Size | None = None
    ) -> list[Block]:
        grid_size = self.markup.with_image_size(image_size).grid_size
        parsed_lines = [*lines.parse_lines(token_ids, logprobs, self._tags_by_token_id, self.tokenizer, grid_size)]
        return [*lines.group_lines_into_blocks(parsed_lines)]


def _is_chat_checkpoint(checkpoint: Checkpoint) -> bool:
    """Return whether the directory or Hub repository name contains "chat". Nothing else identifies that checkpoint."""
    directory = checkpoint.directory
    model_directory = directory.parents[1] if directory.parent.name == "snapshots" else directory
    return "chat" in model_directory.name.lower()


def _apply_chat_template(conversation: Sequence[tuple[str, str]]) -> str:
    """Format the (role, text) pairs of `conversation` as a system prompt followed by "ROLE: text" entries."""
    system_prompt = " ".join(text for role, text in conversation if role == "system") or _DEFAULT_SYSTEM_PROMPT
    entries = (f"{role.upper()}: {text.strip()}".rstrip() for role, text in conversation if role != "system")
    return " ".join([system_prompt, *entries])


def load_processor(checkpoint: Checkpoint) -> ModelProcessor:
    return KosmosProcessor(checkpoint)
