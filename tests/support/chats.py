"""Chat assertions for a real server with a tiny random Unlimited-OCR, on either backend, against transformers."""

import asyncio
import io
import json
import pickle

import openai
import pytest
import torch

from bench.models import reference_unlimited
from bench.servers import parse_metrics
from longread_backends.models import load_processor
from tests.support import parity
from tests.support.live_server import build_image_part, build_user_messages
from tests.support.scripted_backend import wait_until

OUTPUT_LENGTH = 40


class UnpickleCanary:
    """Creates `path` when it is unpickled."""

    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return self._path.touch, ()


def build_pil_image_part(image):
    image.save(file := io.BytesIO(), "PNG")
    return build_image_part(file.getvalue())


def assert_chat_matches_reference(server, checkpoint, scratch_directory):
    """Send requests in SGLang's and in vLLM's form, and check the responses and the metrics."""
    images = [parity.create_noise_image((200, 260)), parity.create_noise_image((300, 200))]
    tokenizer = load_processor(checkpoint).tokenizer
    inputs = reference_unlimited.prepare_inputs(checkpoint, images, tiled=False)
    token_ids, logits = reference_unlimited.generate_greedy(
        reference_unlimited.load_model(checkpoint), inputs, OUTPUT_LENGTH, parity.NO_REPEAT_NGRAM
    )
    no_repeat = {"ngram_size": parity.NO_REPEAT_NGRAM.ngram_size, "window_size": parity.NO_REPEAT_NGRAM.window_size}
    canary = json.dumps({"callable": pickle.dumps(UnpickleCanary(scratch_directory / "loaded")).hex()})
    sglang_options = {
        "images_config": {"image_mode": "base"},
        "custom_params": no_repeat,
        "custom_logit_processor": canary,
    }
    metrics_before = fetch_metrics(server)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="EMPTY", max_retries=0) as client:

        def create_completion(text, extra_body, **options):
            messages = build_user_messages(text, *map(build_pil_image_part, images))
            options |= {"model": "Unlimited-OCR", "max_tokens": OUTPUT_LENGTH, "extra_body": extra_body}
            return client.chat.completions.create(messages=messages, **options)

        completion = create_completion(
            "Multi page parsing.", sglang_options, temperature=0, logprobs=True, top_logprobs=3
        )
        vllm_completion = create_completion(
            "<image>Multi page parsing.", {"vllm_xargs": no_repeat, "skip_special_tokens": True}
        )
        sampled_texts = [
            create_completion("a", {}, temperature=1.5, top_p=0.9, seed=seed).choices[0].message.content
            for seed in (1, 1, 2)
        ]
        with pytest.raises(openai.BadRequestError, match="one image only"):
            create_completion("a", {"images_config": {"image_mode": "gundam"}})
    (choice,) = completion.choices
    prompt_length = inputs["input_ids"].shape[1]
    expected_text = tokenizer.decode(token_ids, skip_special_tokens=False)
    assert (choice.message.content, choice.finish_reason) == (expected_text, "length")
    assert vllm_completion.choices[0].message.content == tokenizer.decode(token_ids, skip_special_tokens=True)
    assert (completion.usage.prompt_tokens, completion.usage.peak_kv_tokens) == (prompt_length, prompt_length + 16)
    top_logprobs = torch.tensor([[entry.logprob for entry in token.top_logprobs] for token in choice.logprobs.content])
    torch.testing.assert_close(top_logprobs, logits.log_softmax(-1).topk(3).values, atol=2e-3, rtol=0)
    assert sampled_texts[0] == sampled_texts[1] != sampled_texts[2]
    assert not (scratch_directory / "loaded").exists()
    metrics = fetch_metrics(server)
    increases = {name: metrics[name] - metrics_before.get(name, 0) for name in metrics}
    assert increases["pages_total unchecked"] == 10
    assert increases["kv_evicted_tokens_total"] >= 2 * (OUTPUT_LENGTH - 16)
    assert (metrics["kv_prefix_tokens"], metrics["kv_window_tokens"], metrics["queued_pages"]) == (0, 0, 0)


def assert_kv_is_reported_and_freed(server):
    """Check the KV gauges in the middle of a stream, and that a disconnect frees the KV."""
    body = {"messages": build_user_messages("a"), "stream": True, "custom_params": {"ngram_size": 3, "window_size": 99}}
    body["prediction"] = {"content": "".join(map(chr, range(32, 127)))}
    with server.http_client.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        for _ in range(80):
            next(lines)
        metrics = fetch_metrics(server)
    assert (metrics["num_requests_running"], metrics["kv_prefix_tokens"], metrics["kv_window_tokens"]) == (1, 2, 16)
    assert 0 < metrics["kv_cache_usage_perc"] < 0.1
    assert metrics["spec_decode_num_draft_tokens_total"] > metrics["spec_decode_num_accepted_tokens_total"]
    asyncio.run(wait_until(lambda: not fetch_metrics(server)["kv_cache_usage_perc"]))


def fetch_metrics(server):
    return parse_metrics(server.http_client.get("/metrics").text)
