"""Assignment of a page group's output to its pages, with real render workers and a scripted backend."""

import asyncio
import random
from contextlib import aclosing
from typing import NamedTuple

import numpy as np
import pymupdf
import pytest
from rapidfuzz import fuzz

from bench import UNLIMITED_OCR_DIRECTORY, recordings
from longread.common.settings import Settings
from longread.exporters.markdown import to_markdown
from longread.reader.async_reader import AsyncReader
from longread_backends.models.unlimited_ocr.grammar import parse_blocks
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import FinishInfo, GenerationChunk
from tests.support import needs_recordings
from tests.support.scripted_backend import ScriptedBackend, wait_until

PAGE_WIDTH, PAGE_HEIGHT = 300, 400
TOKENS_PER_CHUNK = 7


class RandomParagraph(NamedTuple):
    box: list[int]  # In the model's coordinates, from 0 to 999.
    text: str


class RandomTextPdf:
    """A PDF with two paragraphs of random words on each page, at the same positions on all pages if `same_layout`."""

    def __init__(self, page_count, *, scanned=False, same_layout=False):
        self.paragraphs_by_page = []
        pdf = pymupdf.open()
        for index in range(page_count):
            rng = random.Random(index)
            page = pdf.new_page(width=PAGE_WIDTH, height=PAGE_HEIGHT)
            paragraphs = []
            for top in (40, 120) if same_layout else (40 + 45 * index, 100 + 60 * index):
                lines = [" ".join("".join(rng.choices("abdeghnopqu", k=5)) for _ in range(6)) for _ in range(3)]
                page.insert_text((30, top), "\n".join(lines), fontsize=10, lineheight=1.2)
                box = (28 / PAGE_WIDTH, (top - 9) / PAGE_HEIGHT, 215 / PAGE_WIDTH, (top + 28) / PAGE_HEIGHT)
                paragraphs.append(RandomParagraph([round(999 * edge) for edge in box], " ".join(lines)))
            self.paragraphs_by_page.append(paragraphs)
            if scanned:
                pixmap = page.get_pixmap(dpi=100)
                pdf.delete_page(index)
                page = pdf.new_page(width=PAGE_WIDTH, height=PAGE_HEIGHT)
                page.insert_image(page.rect, pixmap=pixmap)
            page.draw_rect((0, 0, 6, 6), color=None, fill=index / 10)  # The gray level encodes the page index.
        self.content = pdf.tobytes()

    def format_page_output(self, page_index, paragraph_count=2):
        paragraphs = self.paragraphs_by_page[page_index][:paragraph_count]
        return "\n".join(f"<|det|>text {box}<|/det|>{text}" for box, text in paragraphs)

    def format_group_output(self, spec):
        """Return the multi-page output that `spec` describes.

        "0 1+2 3/ -" has four segments: page 0, pages 1 and 2 merged, the first half of page 3, and an empty one.
        """
        segments = []
        for segment_spec in spec.split():
            page_outputs = [
                self.format_page_output(int(page_spec[0]), 1 if "/" in page_spec else 2)
                for page_spec in segment_spec.replace("-", "").split("+")
                if page_spec
            ]
            segments.append("<PAGE>" + "\n".join(page_outputs))
        return "\n".join(segments)

    def get_expected_markdown(self, page_index):
        return "\n\n".join(paragraph.text for paragraph in self.paragraphs_by_page[page_index])


class PageGroupBackend(ScriptedBackend):
    """Streams `group_output` for a multi-page request, and the correct output for any single page of `pdf`.

    `finish_reason` ends the multi-page output, or is raised if it is an exception.
    """

    def __init__(self, processor, pdf, group_output, finish_reason="stop"):
        super().__init__(processor)
        self.pdf = pdf
        self.group_output = group_output
        self.finish_reason = finish_reason
        self.single_page_indices = []
        self.streamed_group_output = ""
        self.forced_text = ""  # Its first token is reported as forced by the no-repeat rule.
        self.may_continue = lambda: True  # Awaited after each chunk.

    async def generate(self, request):
        tokenizer = self.model.processor.tokenizer
        text = self.group_output
        finish_reason = self.finish_reason
        is_single_page = request.images[0].shape[:2] != (1024, 1024)
        if is_single_page:
            page_index = round(float(np.mean(request.images[0][2:6, 2:6])) / 25.5)
            self.single_page_indices.append(page_index)
            text = self.pdf.format_page_output(page_index)
            finish_reason = "stop"
        encoding = tokenizer.encode(text, add_special_tokens=False)
        forced_index = -1
        if self.forced_text and self.forced_text in text:
            forced_index = encoding.char_to_token(text.index(self.forced_text))
        for start in range(0, len(encoding.ids), TOKENS_PER_CHUNK):
            token_ids = tuple(encoding.ids[start : start + TOKENS_PER_CHUNK])
            forced_indices = (forced_index - start,) if start <= forced_index < start + TOKENS_PER_CHUNK else ()
            yield GenerationChunk(token_ids, (-0.01,) * len(token_ids), forced_indices=forced_indices)
            if not is_single_page:
                self.streamed_group_output += tokenizer.decode(token_ids, skip_special_tokens=False)
            await wait_until(self.may_continue)
        if isinstance(finish_reason, Exception):
            raise finish_reason
        yield GenerationChunk((1,), (-0.1,), FinishInfo(finish_reason, 3, 9))


def run_pipeline(backend, file, on_page=lambda _: None, **options):
    async def main():
        reader = AsyncReader(Settings(), lambda _: backend.model)
        async with aclosing(reader), reader.open_pipeline(file, **options) as pipeline:
            return await pipeline.collect_document(on_page)

    return asyncio.run(main())


def assert_pages_correct(document, pdf):
    assert [(page.status, page.markdown) for page in document.pages] == [
        ("ok", pdf.get_expected_markdown(index)) for index in range(len(pdf.paragraphs_by_page))
    ]


RETRIED_INDICES_BY_SPEC = {
    "0 1 2 3": [],
    "0 2 3": [1],
    "0 1 1 2 3": [1],
    "0 1+2 3": [1, 2],
    "0 1/ 2 3": [1],
    "0 - 2 3": [1],
    "0 1": [2, 3],
    "0 2 2 3": [1, 2],
    "0 2 1 3": [1],
    "0 1 2 0 3": [],
    "-": [0, 1, 2, 3],
    # In the remaining cases, two faults cancel out in the count of page markers.
    "0 2 3 -": [1],
    "- 0 1 3": [2],
    "0 1+2 3 -": [1, 2],
    "0 2 0 3": [1],
    "0 1 0 1": [2, 3],
}
ASSIGNMENT_CASES = [
    pytest.param(kind, spec, retried_indices, marks=[] if kind == "text" or spec == "0 1+2 3 -" else [pytest.mark.slow])
    for kind in ("text", "scans", "same-layout scans")
    for spec, retried_indices in RETRIED_INDICES_BY_SPEC.items()
    if (kind, spec) != ("same-layout scans", "0 2 1 3")  # A swap of two scans with the same layout is undetectable.
]


@pytest.mark.parametrize(("kind", "spec", "retried_indices"), ASSIGNMENT_CASES)
def test_only_unverified_pages_are_retried(unlimited_processor, kind, spec, retried_indices):
    pdf = RandomTextPdf(4, scanned=kind != "text", same_layout=kind != "scans")
    backend = PageGroupBackend(unlimited_processor, pdf, pdf.format_group_output(spec))
    document = run_pipeline(backend, pdf.content)
    assert_pages_correct(document, pdf)
    if kind == "same-layout scans" and spec != "0 1 2 3":  # The foreground is ambiguous, so more pages are retried.
        assert set(backend.single_page_indices) >= set(retried_indices)
    else:
        assert sorted(backend.single_page_indices) == retried_indices
        assert document.usage.reread_pages == len(retried_indices)


@pytest.mark.parametrize("finish_reason", ["length", "loop", BackendError("The engine died.")])
def test_truncated_group_keeps_its_complete_pages(unlimited_processor, finish_reason):
    pdf = RandomTextPdf(4)
    backend = PageGroupBackend(unlimited_processor, pdf, pdf.format_group_output("0 1 2"), finish_reason)
    assert_pages_correct(run_pipeline(backend, pdf.content), pdf)
    assert sorted(backend.single_page_indices) == [2, 3]


def test_generation_is_aborted_after_too_many_segments(unlimited_processor):
    pdf = RandomTextPdf(2)
    backend = PageGroupBackend(unlimited_processor, pdf, pdf.format_group_output("0 " * 50))
    assert_pages_correct(run_pipeline(backend, pdf.content), pdf)
    assert backend.streamed_group_output.count("<PAGE>") < 10


def test_forced_token_causes_a_retry_in_text_but_not_in_coordinates(unlimited_processor):
    pdf = RandomTextPdf(3)
    backend = PageGroupBackend(unlimited_processor, pdf, pdf.format_group_output("0 1 2"))
    paragraph = pdf.paragraphs_by_page[1][0]
    backend.forced_text = str(paragraph.box[3])
    assert_pages_correct(run_pipeline(backend, pdf.content), pdf)
    backend.forced_text = paragraph.text[6:30]
    pages = run_pipeline(backend, pdf.content).pages
    assert [page.markdown for page in pages] == [*map(pdf.get_expected_markdown, range(3))]
    assert backend.single_page_indices == [1]


def build_account_statements(page_count):
    """Return a PDF of one form filled in for several accounts, and the correct output segment of each page.

    All pages but the last have a chart whose labels are in the text layer.
    """
    pdf = pymupdf.open()
    segments = []
    for index in range(page_count):
        page = pdf.new_page(width=999, height=999)
        lines = [f"Clause {letter} of these terms binds the holder and the bank" for letter in "abcdefgh"]
        lines.append(f"Account {7000 + index} has {1234 * (index + 1)}")
        page.insert_text((100, 120), "\n".join(lines), fontsize=20, lineheight=1.25)
        segments.append("<PAGE><|det|>text [95, 95, 700, 330]<|/det|>" + " ".join(lines))
        if index < page_count - 1:
            page.insert_text((150, 600), "Jan Feb Mar Apr May Jun Jul Aug", fontsize=20)
            segments[-1] += "\n<|det|>image [100, 500, 700, 700]<|/det|>"
    return pdf, segments


def create_segment_backend(processor, segments):
    """Return a backend that outputs `segments` for a multi-page request, and the word "alone" for a single page."""

    async def generate_output(request):
        if len(request.draft_text_layers) > 1:
            return "\n".join(segments), "stop"
        return "<|det|>text [1, 2, 3, 4]<|/det|>alone", "stop"

    return ScriptedBackend(processor, generate_output)


def test_pages_of_one_form_are_distinguished_by_their_values(unlimited_processor):
    pdf, segments = build_account_statements(4)
    segments[1] = segments[1].replace("7001 has 2468", "7999 has 5")
    backend = create_segment_backend(unlimited_processor, segments)
    pages = run_pipeline(backend, pdf.tobytes(), raw_max_tokens_per_page=5000).pages
    page_endings = [page.markdown.split("Account ")[-1] for page in pages]
    assert page_endings == ["7000 has 1234", "alone", "7002 has 3702", "7003 has 4936"]


def test_page_is_retried_if_its_output_omits_an_embedded_scan(unlimited_processor):
    pdf, segments = build_account_statements(2)
    pdf[1].insert_image(pymupdf.Rect(80, 400, 920, 950), pixmap=pdf[0].get_pixmap(clip=(90, 95, 700, 330)))
    backend = create_segment_backend(unlimited_processor, segments)
    pages = run_pipeline(backend, pdf.tobytes(), raw_max_tokens_per_page=5000).pages
    assert [page.markdown == "alone" for page in pages] == [False, True]


def test_scans_with_only_table_blocks_are_assigned(unlimited_processor):
    pdf = RandomTextPdf(3, scanned=True)
    group_output = pdf.format_group_output("0 1 2").replace("<|det|>text", "<|det|>table")
    backend = PageGroupBackend(unlimited_processor, pdf, group_output)
    assert [page.status for page in run_pipeline(backend, pdf.content).pages] == ["ok"] * 3
    assert backend.single_page_indices == []


def test_page_is_delivered_before_its_group_finishes(unlimited_processor):
    pdf = RandomTextPdf(4)
    delivered_pages = []
    backend = PageGroupBackend(unlimited_processor, pdf, pdf.format_group_output("0 1 2 3"))
    backend.may_continue = lambda: delivered_pages or backend.streamed_group_output.count("<PAGE>") < 4
    assert_pages_correct(run_pipeline(backend, pdf.content, delivered_pages.append), pdf)


def test_only_nonblank_page_of_a_group_uses_the_single_page_image_mode(unlimited_processor):
    pdf = RandomTextPdf(1)
    backend = PageGroupBackend(unlimited_processor, pdf, "")
    pdf_with_blank_page = pymupdf.open(stream=pdf.content)
    pdf_with_blank_page.new_page()
    assert [page.status for page in run_pipeline(backend, pdf_with_blank_page.tobytes()).pages] == ["ok", "blank"]
    assert backend.single_page_indices == [0]


@needs_recordings
@pytest.mark.parametrize("name", [name for name in recordings.RECORDING_SOURCES if name.endswith("multi")])
def test_recorded_output_is_assigned_correctly_despite_a_duplicated_page(name):
    filename, page_numbers = recordings.RECORDING_SOURCES[name]
    transcript = recordings.read_transcript(name)
    path = UNLIMITED_OCR_DIRECTORY / "sources" / filename
    single_page_requests = []

    async def replay_transcript(request):
        if len(request.draft_text_layers) > 1:
            return transcript, "stop"
        single_page_requests.append(request)
        return transcript.split("<PAGE>")[7], "stop"

    backend = ScriptedBackend(recordings.load_released_processor(), replay_transcript)
    document = run_pipeline(backend, path, pages=page_numbers, raw_max_tokens_per_page=9000)
    reference_texts = [
        " ".join(page.get_text().replace(".", "").split()) for page in pymupdf.open(path).pages(0, len(page_numbers))
    ]
    for index, page in enumerate(document.pages):
        generated_text = " ".join(block.text for block in page.blocks).replace(".", "")
        scores = [fuzz.ratio(generated_text, reference_text) for reference_text in reference_texts]
        assert scores.index(max(scores)) == index
    segments = transcript.split("<PAGE>")[1:]
    del segments[7:8]  # The duplicate of the table of contents.
    assert [page.markdown for page in document.pages] == [to_markdown(parse_blocks(segment)) for segment in segments]
    assert len(document.pages) == len(page_numbers)
    assert len(single_page_requests) == transcript.count("<PAGE>") - len(page_numbers)


@needs_recordings
def test_recorded_hallucinated_or_omitted_margins_are_repaired_without_a_request():
    filename, page_numbers = recordings.RECORDING_SOURCES["nist207_p01-10_multi"]
    transcript = recordings.read_transcript("nist207_p01-10_multi")
    segments = ["<PAGE>" + segment for segment in transcript.split("<PAGE>")[4:7]]
    backend = create_segment_backend(recordings.load_released_processor(), segments)
    pages = run_pipeline(backend, UNLIMITED_OCR_DIRECTORY / "sources" / filename, pages=page_numbers[3:6]).pages
    margins = [block.text for page in pages for block in page.blocks if block.type == "margin"]
    assert ([page.status for page in pages], backend.call_count) == (["ok"] * 3, 1)
    assert margins == ["This publication is available free of charge from: https://doi.org/10.6028/NIST.SP.800-207"] * 3
