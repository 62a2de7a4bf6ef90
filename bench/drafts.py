"""Measure the draft proposer's tokens per forward pass on real greedy output, with at most 31 tokens per draft."""

import asyncio
import time
from contextlib import aclosing
from itertools import takewhile
from operator import eq

from bench import recordings
from bench.pages import BORN_DIGITAL_PAGES, EXTRA_BORN_DIGITAL_PAGES, list_pages, render_corpus_page
from longread.common.settings import Settings
from longread.pipeline.requests import build_page_request
from longread.runtime.model_resolution import find_model
from longread_backends.spec_decode.cost_model import MAX_DRAFT_TOKENS
from longread_backends.spec_decode.proposer import DraftProposer

UNIFORM_STEP_COSTS = [1] * (1 + MAX_DRAFT_TOKENS)  # By draft length: every forward pass costs the same.


def count_forward_passes(processor, request, token_ids):
    """Return the forward passes that speculative decoding needs to generate `token_ids` for `request`.

    No model is run. The count includes the prefill pass, which has no draft.
    """
    markup = processor.markup.with_image_size(request.image_size)
    proposer = DraftProposer(processor.tokenizer, markup, request.draft_text_layers)
    forward_pass_count = 0
    output_length = 0
    draft = []
    while output_length < len(token_ids):
        matches = map(eq, draft, token_ids[output_length : output_length + len(draft)])
        accepted_count = sum(takewhile(bool, matches))
        new_token_ids = token_ids[output_length : output_length + accepted_count + 1]
        proposer.append_tokens(new_token_ids)
        forward_pass_count += 1
        output_length += len(new_token_ids)
        draft = proposer.propose_draft(UNIFORM_STEP_COSTS)
    return forward_pass_count


async def generate_outputs(model, requests):
    """Start `model.backend`, run all `requests` concurrently, close it, and return each request's list of chunks."""

    async def collect_chunks(request):
        return [chunk async for chunk in model.backend.generate(request)]

    async with aclosing(model.backend):
        await model.backend.start()
        return await asyncio.gather(*map(collect_chunks, requests))


def benchmark_unlimited_ocr():
    """Print the tokens per forward pass of each Unlimited-OCR recording, and of all together."""
    processor = recordings.load_released_processor()
    total_token_count = total_pass_count = 0
    for recording_name in recordings.RECORDING_SOURCES:
        request, token_ids, _ = recordings.load_recording(processor, recording_name)
        pass_count = count_forward_passes(processor, request, token_ids)
        total_token_count += len(token_ids)
        total_pass_count += pass_count
        print(f"{recording_name}: {len(token_ids)} tokens, {len(token_ids) / pass_count:.1f} per forward pass")
    tokens_per_pass = total_token_count / total_pass_count
    print(f"{tokens_per_pass:.2f} tokens per forward pass on Unlimited-OCR's {total_token_count} recorded tokens.")


def benchmark_granite_docling(page_numbers_by_document):
    """Read corpus pages with the CPU model, and print the tokens per forward pass and the proposer's time."""
    model = find_model(Settings(device="cpu"))
    pages = list_pages(page_numbers_by_document)
    rendered_pages = [render_corpus_page(page, model.processor.image_processor) for page in pages]
    requests = [build_page_request(model.processor, [page], use_draft=True) for page in rendered_pages]
    outputs = asyncio.run(generate_outputs(model, requests))
    total_pass_count = 0
    stopped_page_counts = []  # (tokens, forward passes) of each page whose finish reason is "stop".
    start_time = time.perf_counter()
    for (name, page_number), request, chunks in zip(pages, requests, outputs, strict=True):
        token_ids = [token_id for chunk in chunks for token_id in chunk.token_ids]
        finish_reason = chunks[-1].finish_info.reason
        pass_count = count_forward_passes(model.processor, request, token_ids)
        total_pass_count += pass_count
        if finish_reason == "stop":
            stopped_page_counts.append((len(token_ids), pass_count))
        tokens_per_pass = len(token_ids) / pass_count
        print(f"{name} {page_number}: {len(token_ids)} tokens, {tokens_per_pass:.1f} per forward pass, {finish_reason}")
    seconds_per_pass = (time.perf_counter() - start_time) / total_pass_count
    token_counts, pass_counts = zip(*stopped_page_counts, strict=True)
    tokens_per_pass = sum(token_counts) / sum(pass_counts)
    print(f"{tokens_per_pass:.2f} tokens per forward pass on the {len(token_counts)} pages with finish reason stop.")
    print(f"The draft proposer takes {seconds_per_pass * 1000:.2f} ms per forward pass.")


def main():
    benchmark_unlimited_ocr()
    benchmark_granite_docling(BORN_DIGITAL_PAGES)
    benchmark_granite_docling(EXTRA_BORN_DIGITAL_PAGES)


if __name__ == "__main__":
    main()
