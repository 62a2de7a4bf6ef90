"""A backend with scripted output, for behavior that a real model cannot produce on demand."""

import asyncio
from contextlib import aclosing

from longread.common.settings import Settings
from longread.reader.async_reader import AsyncReader
from longread.runtime.services import LoadedModel
from longread_backends.protocol.backend import BackendStats
from longread_backends.protocol.generation import FinishInfo, GenerationChunk


def format_doctags_page(text):
    return f"<doctag><text><loc_50><loc_100><loc_250><loc_125>{text}</text>\n</doctag>"


async def echo_text_layer(request):
    """Return the page's text layer as one block."""
    return format_doctags_page(
        " ".join(line.text for text_layer in request.draft_text_layers or () for line in text_layer) or "ink"
    ), "stop"


async def transcribe_text_lines(request):
    """Return each line of the text layer as a block with its own box, which passes validation."""
    lines = [(line.text, [round(500 * edge) for edge in line.box]) for line in request.draft_text_layers[0]]
    blocks = (f"<text>{''.join(f'<loc_{edge}>' for edge in edges)}{text}</text>\n" for text, edges in lines)
    return f"<doctag>{''.join(blocks)}</doctag>", "stop"


class ScriptedBackend:
    """`await script(request)` returns the output text and the finish reason."""

    concurrency = 2
    logprob = -0.1
    device_description = "a script"
    tokens_per_chunk = None  # None sends the whole output in one chunk

    def __init__(self, processor, script=echo_text_layer):
        self.model = LoadedModel("scripted", processor, self)
        self.script = script
        self.call_count = 0
        self.running_count = 0
        self.is_loaded = False

    async def start(self):
        self.is_loaded = True
        return self.concurrency

    def describe_device(self):
        return self.device_description

    async def generate(self, request):
        self.call_count += 1
        self.running_count += 1
        try:
            text, reason = await self.script(request)
            token_ids = tuple(self.model.processor.tokenizer.encode(text, add_special_tokens=False).ids)
            finish_info = FinishInfo(reason, 3, len(request.prompt_token_ids) + len(token_ids))
            chunk_size = self.tokens_per_chunk or len(token_ids) or 1
            for offset in range(0, len(token_ids) or 1, chunk_size):
                chunk_token_ids = token_ids[offset : offset + chunk_size]
                logprobs = (self.logprob,) * len(chunk_token_ids)
                is_last = offset + chunk_size >= len(token_ids)
                yield GenerationChunk(chunk_token_ids, logprobs, finish_info if is_last else None)
        finally:
            self.running_count -= 1

    def is_healthy(self):
        return self.is_loaded

    def get_stats(self):
        return BackendStats(self.running_count)

    async def aclose(self):
        self.is_loaded = False


def run_with_reader(backend, scenario, **settings):
    async def main():
        async with aclosing(AsyncReader(Settings(**settings), lambda _: backend.model)) as reader:
            return await scenario(reader)

    return asyncio.run(main())


async def read_document(reader, file, **options):
    async with reader.open_pipeline(file, **options) as pipeline:
        return await pipeline.collect_document()


def read_with_backend(backend, file, **options):
    return run_with_reader(backend, lambda reader: read_document(reader, file, **options))


async def wait_until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
