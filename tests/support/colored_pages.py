"""A page with one color per paragraph, and a scripted model that transcribes any crop of it by those colors."""

import asyncio

import numpy as np
import pymupdf

from longread.common.settings import Settings
from longread.reader.async_reader import AsyncReader
from tests.support.scripted_backend import ScriptedBackend, read_document

PARAGRAPHS_BY_COLOR = {
    (200, 0, 0): (
        "The harbour board met on the first day of spring\n"
        "and heard that 1,284 ships had come in over\n"
        "the winter, which was more than anyone hoped."
    ),
    (0, 130, 0): (
        "Repairs to the northern wall will take two years\n"
        "and should cost about 37.5 million, unless the\n"
        "price of stone goes up again before the autumn."
    ),
    (0, 0, 200): (
        "Several members asked that the old lighthouse\n"
        "be opened to visitors, and the clerk was told to\n"
        "find out what the insurers would have to say."
    ),
}
PARAGRAPH_TEXTS = [" ".join(text.split()) for text in PARAGRAPHS_BY_COLOR.values()]
EXPECTED_MARKDOWN = "\n\n".join(PARAGRAPH_TEXTS)
PARAGRAPH_BOXES = [(60, 90, 395, 143), (60, 290, 395, 343), (60, 490, 375, 543)]  # of 500 by 700 points


def build_colored_pdf(*, scanned=False, quarter_turns=0, edit_page=lambda page: None):
    """Return the PDF. Its content is rotated clockwise by `quarter_turns`, with no /Rotate entry."""
    source, document = pymupdf.open(), pymupdf.open()
    page = source.new_page(width=500, height=700)
    for (color, text), box in zip(PARAGRAPHS_BY_COLOR.items(), PARAGRAPH_BOXES, strict=True):
        page.insert_text((60, box[1] + 11), text, fontsize=14, fontname="hebo", color=np.divide(color, 255).tolist())
    edit_page(page)
    if not scanned and not quarter_turns:
        return source.tobytes()
    output_page = document.new_page(width=700 if quarter_turns % 2 else 500, height=500 if quarter_turns % 2 else 700)
    if scanned:
        output_page.insert_image(output_page.rect, pixmap=page.get_pixmap(dpi=150), rotate=-90 * quarter_turns % 360)
    else:
        output_page.show_pdf_page(output_page.rect, source, rotate=-90 * quarter_turns)
    return document.tobytes(deflate=True)


def format_doctags_block(text, box, label="text"):
    """Return one block in DocTags. `box` is in points of the 500 by 700 page."""
    edges = (round(edge * 500 / side) for edge, side in zip(box, (500, 700) * 2, strict=True))
    return f"<{label}>{''.join(f'<loc_{edge}>' for edge in edges)}{text}</{label}>\n"


CORRECT_BLOCK_OUTPUTS = [
    format_doctags_block(text, box) for text, box in zip(PARAGRAPH_TEXTS, PARAGRAPH_BOXES, strict=True)
]


def transcribe_by_color(request):
    """Return a DocTags block for each paragraph whose color is in the request's image."""
    pixels = request.images[0][::2, ::2].astype(np.int16)
    output = ""
    for color, text in zip(PARAGRAPHS_BY_COLOR, PARAGRAPH_TEXTS, strict=True):
        rows, columns = np.nonzero(abs(pixels - color).max(2) < 40)
        if len(rows) > 50:
            x, y = columns * 500 / pixels.shape[1], rows * 700 / pixels.shape[0]
            output += format_doctags_block(text, (x.min(), y.min(), x.max(), y.max()))
    return output, "stop"


class ReaderHarness:
    """One reader for many tests, since its workers take a second to start."""

    def __init__(self, processor):
        self.backend = ScriptedBackend(processor)
        self._loop = asyncio.Runner()
        self._reader = AsyncReader(Settings(), lambda _: self.backend.model)

    def read_document(
        self, file, first_output=transcribe_by_color, later_output=transcribe_by_color, logprob=-0.01, **options
    ):
        """Read `file`, with `first_output` for the first request and `later_output` for the others.

        Each is a function of the request, a text, or a text and a finish reason.
        """
        self.requests = []

        async def generate_output(request):
            self.requests.append(request)
            output = first_output if len(self.requests) == 1 else later_output
            output = output(request) if callable(output) else output
            return (f"<doctag>{output}</doctag>", "stop") if isinstance(output, str) else output

        self.backend.script = generate_output
        self.backend.logprob = logprob
        return self._loop.run(read_document(self._reader, file, **options))

    def export_document(self, document, format, file, password=None):
        export_coroutine = self._reader.exporter.export(
            document, format, lambda: self._reader.open_input_document(file, password)
        )
        with self._loop.run(export_coroutine) as exported:
            return exported.read()

    def close(self):
        self._loop.run(self._reader.aclose())
        self._loop.close()
