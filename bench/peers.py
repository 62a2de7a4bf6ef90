"""The engines that `bench.speed` compares.

Each `start_*` context manager loads a model and yields a function from a list of pages, each a (corpus document name,
page number) pair, to a list of `EnginePageOutput`.
"""

import asyncio
import base64
import io
import os
import shlex
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import httpx
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import longread
from bench import CORPUS_DIRECTORY
from bench.pages import render_corpus_page
from bench.sglang_servers import STOCK_SGLANG_MODULE, start_sglang_process
from longread.common.settings import Settings
from longread.exporters.markdown import to_markdown
from longread.reader.async_reader import AsyncReader
from longread.runtime.model_resolution import get_default_model_name
from longread.validation.output_checks import is_malformed_output
from longread_backends.sglang.port import reserve_port
from longread_kernels.cpu.jit import HAS_BFLOAT16

INSTRUCTION = "Convert this page to docling."
PROMPT_TEMPLATE = f"<|start_of_role|>user<|end_of_role|>{{}}{INSTRUCTION}<|end_of_text|>\n"
PROMPT_TEMPLATE += "<|start_of_role|>assistant<|end_of_role|>"
WARM_UP_PAGE = "digital/invoice-contoso.pdf", 1
BLANK_PDF_PATH = CORPUS_DIRECTORY / "awkward" / "blank-no-contents.pdf"
# A baseline may generate this multiple of Longread's tokens for a page, plus this many tokens.
_MAX_TOKEN_RATIO = 1.5
_MAX_TOKEN_MARGIN = 200
_STOCK_SGLANG_CONCURRENCY = 64


class EnginePageOutput(NamedTuple):
    """An engine's result for one page. `failure_reason` is None if the page passed that engine's checks."""

    markdown: str
    failure_reason: str | None


@contextmanager
def start_longread(token_counts, **settings):
    """Start a `longread.Reader` with `settings`. It records each page's completion tokens in `token_counts`."""

    def read_page(page):
        name, page_number = page
        document = reader.read((CORPUS_DIRECTORY / name).read_bytes(), pages=str(page_number))
        token_counts[page] = document.usage.completion_tokens
        return EnginePageOutput(document.pages[0].markdown, document.pages[0].reason)

    def read_pages(pages):
        with ThreadPoolExecutor(len(pages)) as pool:
            return list(pool.map(read_page, pages))

    with longread.Reader(**settings) as reader:
        reader.read(BLANK_PDF_PATH)  # Loads the model. A blank page needs no inference.
        yield read_pages


@contextmanager
def start_longread_without_repair(token_counts):
    """Start Longread with the workload of a baseline: one request per page, under the same token limit."""

    async def read_page(name, page_number):
        max_tokens = _compute_max_tokens(token_counts[name, page_number])
        path = CORPUS_DIRECTORY / name
        async with reader.open_pipeline(path, pages=str(page_number), raw_max_tokens_per_page=max_tokens) as pipeline:
            (page_result,) = (await pipeline.collect_document()).pages
        return EnginePageOutput(page_result.markdown, None)

    async def read_pages(pages):
        return await asyncio.gather(*(read_page(*page) for page in pages))

    with asyncio.Runner() as runner:
        reader = AsyncReader(Settings())
        try:
            runner.run(reader.load_model())
            yield lambda pages: runner.run(read_pages(pages))
        finally:
            runner.run(reader.aclose())


def _compute_max_tokens(longread_token_count):
    """Return a baseline's token limit for a page. Baselines have no repetition detector to end a loop."""
    return int(longread_token_count * _MAX_TOKEN_RATIO) + _MAX_TOKEN_MARGIN


class BaselineFrontEnd:
    """Longread's rendering and parsing for baselines, which take images and emit DocTags. All get identical pixels.

    `token_counts` has Longread's completion tokens by page, from which the baselines' token limits follow.
    """

    def __init__(self, processor, token_counts):
        self._processor = processor
        self._token_counts = token_counts
        self._render_lock = threading.Lock()

    def render_image(self, page):
        """Return the first model image of the corpus `page`, as a PIL image."""
        with self._render_lock:
            return Image.fromarray(render_corpus_page(page, self._processor.image_processor).images[0])

    def render_base64_image(self, page):
        """Return `render_image(page)` as a base64 BMP."""
        buffer = io.BytesIO()
        self.render_image(page).save(buffer, "BMP")
        return base64.b64encode(buffer.getvalue()).decode()

    def get_max_tokens(self, page):
        return _compute_max_tokens(self._token_counts[page])

    def parse_output(self, token_ids):
        """Return the `EnginePageOutput` for `token_ids`, which fails if they are malformed or lack a stop token."""
        has_stop_token = token_ids[-1] in self._processor.stop_token_ids
        blocks = self._processor.parse_output(token_ids)
        is_valid = has_stop_token and not is_malformed_output(blocks)
        return EnginePageOutput(to_markdown(blocks), None if is_valid else "Truncated or malformed.")


def load_transformers_processor(model_name):
    """Return transformers' `Idefics3Processor` for `model_name`, with its PIL image processor."""
    image_processor = Idefics3ImageProcessorPil.from_pretrained(model_name)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    return Idefics3Processor(image_processor, tokenizer, image_seq_len=64, chat_template=tokenizer.chat_template)


def build_transformers_inputs(processor, image):
    """Return the model inputs that transformers' `processor` builds for `INSTRUCTION` and one PIL `image`."""
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": INSTRUCTION}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=[prompt], images=[[image]], return_tensors="pt")


@contextmanager
def start_transformers(front_end, model_name):
    """Load transformers' model in this CPU's faster dtype. It uses the KV cache, which the checkpoint disables."""
    processor = load_transformers_processor(model_name)
    dtype = torch.bfloat16 if HAS_BFLOAT16 else torch.float32
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=dtype)

    def read_page(page):
        inputs = build_transformers_inputs(processor, front_end.render_image(page))
        max_tokens = front_end.get_max_tokens(page)
        (token_ids,) = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, use_cache=True)
        return front_end.parse_output(token_ids[inputs["input_ids"].shape[1] :].tolist())

    yield lambda pages: list(map(read_page, pages))


@contextmanager
def start_llama_cpp(front_end, command):
    """Start the llama-server command line `command`. It reads as many pages concurrently as it has slots."""

    def read_page(page):
        prompt = {
            "prompt_string": PROMPT_TEMPLATE.format(server_properties["media_marker"]),
            "multimodal_data": [front_end.render_base64_image(page)],
        }
        options = {"n_predict": front_end.get_max_tokens(page), "temperature": 0, "top_k": 1, "cache_prompt": False}
        response = client.post("/completion", json={"prompt": prompt, "return_tokens": True, **options})
        return front_end.parse_output(response.raise_for_status().json()["tokens"])

    with reserve_port() as port, _start_llama_server(command, port) as client:
        server_properties = client.get("/props").json()
        yield partial(_read_longest_first, front_end, read_page, server_properties["total_slots"])


def _read_longest_first(front_end, read_page, concurrency, pages):
    """Return `read_page` of each of `pages`. The longest start first, so that no long request runs alone at the end."""
    sorted_pages = sorted(pages, key=front_end.get_max_tokens, reverse=True)
    with ThreadPoolExecutor(concurrency) as pool:
        outputs = dict(zip(sorted_pages, pool.map(read_page, sorted_pages), strict=True))
    return [outputs[page] for page in pages]


@contextmanager
def start_longread_on_sglang(token_counts):
    """Like `start_longread`, with an SGLang server that has the rswa attention backend."""
    server_args = f"--model-path={get_default_model_name('cpu')}", "--attention-backend=rswa"
    with (
        start_sglang_process("sglang.launch_server", *server_args) as server,
        start_longread(token_counts, backend=server.wait_until_ready().url) as read_pages,
    ):
        yield read_pages


@contextmanager
def start_stock_sglang(front_end, server_args):
    """Start stock SGLang with the option string `server_args`. A warm-up page compiles some of its operators."""

    def read_page(page, max_tokens=None):
        sampling_params = {"temperature": 0, "max_new_tokens": max_tokens or front_end.get_max_tokens(page)}
        body = {
            "text": PROMPT_TEMPLATE.format("<image>"),
            "image_data": front_end.render_base64_image(page),
            "sampling_params": sampling_params,
        }
        response = server.http_client.post("/generate", json=body)
        return front_end.parse_output(response.raise_for_status().json()["output_ids"])

    fixed_args = [
        f"--model-path={get_default_model_name('cpu')}",
        "--device=cpu",
        "--skip-server-warmup",
        "--watchdog-timeout=3600",
        "--max-total-tokens=65536",
    ]
    with start_sglang_process(STOCK_SGLANG_MODULE, *fixed_args, *shlex.split(server_args)) as server:
        server.wait_until_ready()
        read_page(WARM_UP_PAGE, max_tokens=8)
        yield partial(_read_longest_first, front_end, read_page, _STOCK_SGLANG_CONCURRENCY)


@contextmanager
def _start_llama_server(command, port):
    """Run `command` on `port`, and yield an HTTP client once it is healthy. Exit with its log if it ends first."""
    args = [*shlex.split(command), "--host", "127.0.0.1", "--port", str(port), "--threads", str(os.cpu_count())]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
    with client, tempfile.TemporaryFile("w+") as log, subprocess.Popen(args, stdout=log, stderr=log) as server:
        try:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.2)
            else:
                log.seek(0)
                raise SystemExit(log.read())
            yield client
        finally:
            server.kill()
