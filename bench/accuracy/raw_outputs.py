"""Score a model's raw chat output on a user's own data: pages transcribed with DAN's tags, or questions."""

import asyncio
import json
import math
from contextlib import aclosing

from bench.accuracy import layout_metrics, published_metrics
from bench.accuracy.report import print_table
from longread.chat.request import ChatInput, ChatInputMessage
from longread.reader.async_reader import AsyncReader
from longread_backends.models.dan.tags import DecodedSymbol, select_grammar
from longread_backends.protocol.generation import SamplingParams


async def _generate_chat_outputs(settings, prompts):
    """Return the model's processor, and a list of `ChatDelta` for each (file, text) pair in `prompts`."""
    async with aclosing(AsyncReader(settings)) as reader:
        processor = (await reader.load_model()).model.processor
        outputs = []
        for file, text in prompts:
            messages = [ChatInputMessage("user", text, [file]), ChatInputMessage("assistant", "")]
            async with reader.open_chat(ChatInput(messages, SamplingParams(processor.max_model_len))) as deltas:
                outputs.append([delta async for delta in deltas])
        return processor, outputs


def _decode_symbols(tokenizer, deltas):
    return [
        DecodedSymbol(tokenizer.id_to_token(token.token_id), math.exp(token.logprob))
        for delta in deltas
        for token in delta.token_logprobs
    ]


def evaluate_tagged_pages(settings, args):
    """Print DAN's metrics for a directory of images, each with its tagged ground truth in a .txt of the same stem."""
    image_paths = sorted(path for path in args.pages.iterdir() if path.suffix != ".txt")
    references = [path.with_suffix(".txt").read_text(encoding="utf-8-sig") for path in image_paths]
    processor, outputs = asyncio.run(_generate_chat_outputs(settings, [(path, "") for path in image_paths]))
    grammar = select_grammar(processor.tokenizer.get_vocab())
    predictions = [_decode_symbols(processor.tokenizer, deltas) for deltas in outputs]
    pairs = list(zip(predictions, references, strict=True))
    text_pairs = [("".join(symbol.text for symbol in symbols), reference) for symbols, reference in pairs]
    symbol_pairs = [(symbols, [*map(DecodedSymbol, reference)]) for symbols, reference in pairs]
    row = [
        len(pairs),
        published_metrics.compute_cer(text_pairs),
        published_metrics.compute_wer(text_pairs),
        layout_metrics.compute_loer(symbol_pairs, grammar),
        layout_metrics.compute_map_cer(symbol_pairs, grammar),
        layout_metrics.compute_pper(predictions, grammar),
    ]
    print_table(["Pages", "CER", "WER", "LOER", "mAP_CER", "PPER"], [row])


def evaluate_questions(settings, args):
    """Print the ANLS of a JSONL list whose lines have a `file` (relative to the list), a `question` and `answers`."""
    rows = [json.loads(line) for line in args.list.read_bytes().splitlines() if line.strip()]
    prompts = [(args.list.parent / row["file"], row["question"]) for row in rows]
    _, outputs = asyncio.run(_generate_chat_outputs(settings, prompts))
    predictions = ["".join(delta.text for delta in deltas) for deltas in outputs]
    pairs = [(prediction, row["answers"]) for prediction, row in zip(predictions, rows, strict=True)]
    print_table(["Questions", "ANLS"], [[len(rows), float(published_metrics.compute_anls(pairs))]])
