"""Compare how many requests fit in one KV pool in stock SGLang and the rswa backend, on a tiny random Unlimited-OCR."""

import asyncio
import base64
import io
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from bench.models import random_unlimited
from bench.sglang_servers import STOCK_SGLANG_MODULE, connect_backend, start_sglang_process
from longread_backends.models import load_processor
from longread_backends.protocol.generation import GenerationRequest, NoRepeatNgramParams, SamplingParams
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS

# Eight requests, each with the prompt of one page in base mode, the tiny model's window, and a full draft.
KV_POOL_SLOT_COUNT = 8 * (291 + 16 + MAX_DRAFT_TOKENS)
_KV_POOL_ARG = f"--max-total-tokens={KV_POOL_SLOT_COUNT}"
STOCK_SERVER_ARGS = ["--attention-backend=torch_native", "--skip-server-warmup", _KV_POOL_ARG]
_RSWA_SERVER_ARGS = ["--attention-backend=rswa", _KV_POOL_ARG]
# With these variables, stock SGLang reserves only one window per request and evicts at every step.
_TUNED_STOCK_ENVIRONMENT = {"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "16", "SGLANG_SWA_EVICTION_INTERVAL": "1"}
_OUTPUT_LENGTHS = (200, 700, 1500)
_REQUEST_COUNT = 12


def create_noise_images(image_count):
    """Return `image_count` different 900 x 500 PIL images of seeded block noise."""
    noise = np.random.default_rng(0).integers(0, 256, (image_count, 20, 20, 3), np.uint8)
    return [Image.fromarray(pixels).resize((900, 500), Image.Resampling.NEAREST) for pixels in noise]


def encode_png_base64(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def run_stock_load(server, images, output_token_count):
    """Stream one request per image from stock SGLang, all concurrently, each for exactly `output_token_count` tokens.

    Return, for each event in order of arrival, its request's output length and the number of requests that have
    produced output and not finished.
    """
    sampling_params = {"temperature": 0, "max_new_tokens": output_token_count, "min_new_tokens": output_token_count}
    common_body = {"text": "<image>document parsing.", "images_config": {"image_mode": "base"}}
    running_request_ids = set()
    events = []

    def stream_request(image_data):
        body = common_body | {"sampling_params": sampling_params, "image_data": image_data, "stream": True}
        with server.http_client.stream("POST", "/generate", json=body) as response:
            for line in response.iter_lines():
                if "{" not in line:
                    continue
                meta_info = json.loads(line.removeprefix("data: "))["meta_info"]
                if meta_info["finish_reason"]:
                    running_request_ids.discard(meta_info["id"])
                else:
                    running_request_ids.add(meta_info["id"])
                events.append((meta_info["completion_tokens"], len(running_request_ids)))
        assert meta_info["completion_tokens"] == output_token_count, meta_info

    with ThreadPoolExecutor(len(images)) as pool:
        list(pool.map(stream_request, [*map(encode_png_base64, images)]))
    return events


def measure_stock_concurrency(server, images, output_token_count):
    """Flush the stock server's cache, and return the peak number of running requests during `run_stock_load`."""
    server.http_client.post("/flush_cache?timeout=30")
    return max(running_count for _, running_count in run_stock_load(server, images, output_token_count))


async def measure_rswa_concurrency(server, checkpoint, images, max_tokens):
    """Send one request per image to an rswa server, all concurrently, and return the peak number that are running."""
    processor = load_processor(checkpoint)

    async def measure_peak_running_count(image):
        model_images = processor.multi_page_config.image_processor.preprocess_image(image)
        sampling_params = SamplingParams(max_tokens, no_repeat_ngram=NoRepeatNgramParams(2, 40))
        prompt_token_ids = processor.build_ocr_prompt(model_images)
        request = GenerationRequest(prompt_token_ids, sampling_params, model_images, draft_text_layers=((),))
        chunks = backend.generate(request)
        return max([backend.get_stats().running_request_count async for chunk in chunks if not chunk.finish_info])

    async with connect_backend(server, checkpoint, processor.window) as backend:
        return max(await asyncio.gather(*map(measure_peak_running_count, images)))


def main():
    images = create_noise_images(_REQUEST_COUNT)
    with tempfile.TemporaryDirectory() as model_path:
        checkpoint = random_unlimited.save_tiny_checkpoint(Path(model_path))
        common_args = [f"--model-path={model_path}", "--device=cpu", "--dtype=float32", "--max-running-requests=16"]
        print(f"Peak running requests of {len(images)}, in {KV_POOL_SLOT_COUNT} KV slots, max_tokens {_OUTPUT_LENGTHS}")
        for label, environment in (("Stock", {}), ("Stock, tuned", _TUNED_STOCK_ENVIRONMENT)):
            with start_sglang_process(STOCK_SGLANG_MODULE, *common_args, *STOCK_SERVER_ARGS, **environment) as server:
                peak_counts = [
                    measure_stock_concurrency(server.wait_until_ready(), images, length) for length in _OUTPUT_LENGTHS
                ]
                print(label, peak_counts, flush=True)
        with start_sglang_process("sglang.launch_server", *common_args, *_RSWA_SERVER_ARGS) as server:
            peak_counts = [
                asyncio.run(measure_rswa_concurrency(server.wait_until_ready(), checkpoint, images, length))
                for length in _OUTPUT_LENGTHS
            ]
            print("rswa", peak_counts)


if __name__ == "__main__":
    main()
