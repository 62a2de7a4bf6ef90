"""Recorded outputs of the released Unlimited-OCR weights, and the generation requests for the same pages."""

from dataclasses import replace
from typing import NamedTuple

from bench import UNLIMITED_OCR_DIRECTORY
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_backends.protocol.generation import GenerationRequest

NIST_FILENAME = "NIST.SP.800-207.pdf"
PAPER_FILENAME = "Unlimited-OCR.pdf"
# Maps a recording's name to its source PDF and page numbers.
RECORDING_SOURCES = {
    "e2e-sample_p01-02_multi": ("e2e-sample.pdf", range(1, 3)),
    "nist207_p01-10_multi": (NIST_FILENAME, range(1, 11)),
    "nist207_p18_base": (NIST_FILENAME, [18]),
    "nist207_p27_base": (NIST_FILENAME, [27]),
    "nist207_p38_base": (NIST_FILENAME, [38]),
    "paper_p01-03_multi": (PAPER_FILENAME, range(1, 4)),
    "paper_p10_gundam": (PAPER_FILENAME, [10]),
}


class Recording(NamedTuple):
    """A request, and the output token ids that the released model generated for its pages."""

    request: GenerationRequest
    token_ids: list[int]
    page_count: int


def load_released_processor():
    """Return the `ModelProcessor` for Unlimited-OCR's released config and tokenizer. It needs no weights."""
    return load_processor(resolve_checkpoint(str(UNLIMITED_OCR_DIRECTORY / "checkpoint")), download_weights=False)


def read_transcript(recording_name):
    """Return the recorded output as text, with the model's markup."""
    return (UNLIMITED_OCR_DIRECTORY / "transcripts" / f"{recording_name}.txt").read_text(encoding="utf-8").rstrip("\n")


def render_source_pages(processor, recording_name):
    """Return a `RenderedPage` for each page of the recording, in the image mode that it was recorded in."""
    from longread.documents.input_document import InputDocument
    from longread.workers.messages import RenderPage
    from longread.workers.process import RenderWorker

    filename, page_numbers = RECORDING_SOURCES[recording_name]
    worker = RenderWorker()
    document = InputDocument(UNLIMITED_OCR_DIRECTORY / "sources" / filename, None)
    is_tiled = recording_name.endswith("gundam")
    image_processor = processor.image_processor if is_tiled else processor.multi_page_config.image_processor
    return [worker.handle_request(RenderPage(document, page_number, image_processor)) for page_number in page_numbers]


def extract_source_pages(recording_name):
    """Return the bytes of a PDF that has only the recording's pages."""
    import pymupdf

    filename, page_numbers = RECORDING_SOURCES[recording_name]
    with pymupdf.open(UNLIMITED_OCR_DIRECTORY / "sources" / filename) as document:
        document.select([page_number - 1 for page_number in page_numbers])
        return document.tobytes(garbage=3)


def load_recording(processor, recording_name):
    """Return a `Recording` whose request drafts from the text layers, and whose token ids end with the stop token."""
    from longread.pipeline.requests import build_page_request

    pages = render_source_pages(processor, recording_name)
    encoding = processor.tokenizer.encode(read_transcript(recording_name), add_special_tokens=False)
    token_ids = [*encoding.ids, *processor.stop_token_ids]
    return Recording(build_page_request(processor, pages, use_draft=True), token_ids, len(pages))


def truncate_recording(recording, token_count=40):
    """Return `recording` limited to its first `token_count` output tokens, for a warm-up run."""
    sampling_params = replace(recording.request.sampling_params, max_tokens=token_count)
    request = replace(recording.request, sampling_params=sampling_params)
    return recording._replace(request=request, token_ids=recording.token_ids[:token_count])
