"""The `longread ask` command."""

import asyncio
import logging
import sys
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from longread.chat.generation import ChatGeneration
from longread.chat.request import ChatInput, ChatInputMessage
from longread.cli import model_download
from longread.cli.logging_config import configure_cli_logging
from longread.common.errors import UsageError
from longread.common.settings import OcrSettings
from longread.reader.async_reader import AsyncReader
from longread_backends.protocol.generation import SamplingParams

_MODEL_HINT = "give --model with one that does, such as mPLUG/DocOwl2 or microsoft/kosmos-2.5-chat"


def run_command(cli_args: dict[str, Any]) -> int:
    """Print the answer to each question about the input file, and return the exit status."""
    input_name = cli_args.pop("input")
    questions = cli_args.pop("questions")
    settings = OcrSettings.from_options(cli_args)
    if not all(question.strip() for question in questions):
        raise UsageError("A question is empty.")
    if settings.model is None and not settings.is_remote:
        raise UsageError(f"The default model reads pages and does not answer questions; {_MODEL_HINT}.")
    configure_cli_logging()
    model = model_download.find_model(settings)
    if not model.processor.supports_questions:
        raise UsageError(f"The model {model.name} does not answer questions; {_MODEL_HINT}.")
    file = sys.stdin.buffer.read() if input_name == "-" else input_name
    sampling_params = SamplingParams(model.processor.max_model_len)
    chat_inputs = [
        ChatInput([ChatInputMessage("user", question, [file]), ChatInputMessage("assistant", "")], sampling_params)
        for question in questions
    ]
    return asyncio.run(_print_answers(AsyncReader(settings, lambda _: model), chat_inputs, settings))


async def _print_answers(reader: AsyncReader, chat_inputs: Sequence[ChatInput], settings: OcrSettings) -> int:
    """Stream the answer to each of `chat_inputs` to stdout, with a blank line between them, and close `reader`."""
    async with aclosing(reader):
        for index, chat_input in enumerate(chat_inputs):
            async with reader.open_chat(chat_input, pages=settings.pages, password=settings.password) as generation:
                if generation.page_group_count > 1:
                    raise UsageError("This model answers about one page at a time; choose it with --pages.")
                await _stream_answer(generation, separator="\n" if index else "")
            if generation.finish_reason != "stop":
                cause = "began to repeat itself" if generation.finish_reason == "loop" else "reached its token limit"
                logging.getLogger(__name__).warning("The answer is cut short, since the model %s", cause)
    return 0


async def _stream_answer(generation: ChatGeneration, separator: str) -> None:
    """Write `separator`, the generated text without its leading whitespace, and a newline to stdout."""
    has_written_text = False
    async for delta in generation:
        text = delta.text if has_written_text else delta.text.lstrip()
        if text:
            _write_stdout(text if has_written_text else separator + text)
            has_written_text = True
    _write_stdout("\n" if has_written_text else separator + "\n")


def _write_stdout(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()
