"""Measure how many words of a searchable PDF's invisible text lie on the line where they are visible.

Each born-digital page is converted to a scan and paired with the blocks that were read from the original. The
original's text layer gives each word's true position, so this measures text placement only, and not recognition.
"""

import io
import re
import tempfile
import time
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pymupdf
from PIL import Image

from bench import CORPUS_DIRECTORY
from bench.accuracy.documents import DIGITAL_CATEGORY
from bench.accuracy.run import LONGREAD_VARIANT, load_result
from longread.documents.input_document import InputDocument
from longread.pipeline.page_result import build_page_result
from longread.validation.page_validation import PageValidation
from longread.workers.messages import OverlayTextLayer, RenderPage
from longread.workers.process import RenderWorker
from longread_backends.layout.geometry import BoundingBox, to_relative_box

SCAN_DPI = 200
_SCAN_JPEG_QUALITY = 70
_MIN_WORD_LENGTH = 4  # In word characters. Shorter words are not scored.


def save_simulated_scan(page, skew_degrees, output_path):
    """Save a PyMuPDF `page` as a JPEG rotated by `skew_degrees`, and return the matrix from page to scan, in points."""
    image = Image.open(io.BytesIO(page.get_pixmap(dpi=SCAN_DPI).tobytes("ppm")))
    skewed_image = image.rotate(skew_degrees, Image.Resampling.BICUBIC, fillcolor="white")
    skewed_image.save(output_path, quality=_SCAN_JPEG_QUALITY, dpi=(SCAN_DPI, SCAN_DPI))
    center = page.rect.br / 2
    return pymupdf.Matrix(1, 0, 0, 1, *-center) * pymupdf.Matrix(-skew_degrees) * pymupdf.Matrix(1, 0, 0, 1, *center)


def count_aligned_words(original_page, page_result, skew_matrix, searchable_page):
    """Count the words of `original_page` that occur in `page_result`, by category ("table" or "other").

    The key `(category, "line")` counts those that `searchable_page` has at the height of the original word, and
    `(category, "word")` those that also overlap it.
    """
    overlay_boxes_by_word = defaultdict(list)
    counts = Counter()
    for *coordinates, word, _, _, _ in searchable_page.get_text("words"):
        overlay_boxes_by_word[word].append(pymupdf.Rect(coordinates) * ~skew_matrix)
    block_types_by_word = {word: block.type for block in page_result.blocks for word in block.text.split()}
    for *coordinates, word, _, _, _ in original_page.get_text("words"):
        if len(re.findall(r"\w", word)) >= _MIN_WORD_LENGTH and word in block_types_by_word:
            box = pymupdf.Rect(coordinates) * original_page.rotation_matrix
            category = "table" if block_types_by_word[word] == "table" else "other"
            same_line_boxes = [x for x in overlay_boxes_by_word[word] if box.y0 < (x.y0 + x.y1) / 2 < box.y1]
            counts[category] += 1
            counts[category, "line"] += bool(same_line_boxes)
            counts[category, "word"] += any(map(box.intersects, same_line_boxes))
    return counts


def measure_page_alignment(original_page, page_result, skew_degrees, worker, image_processor, scratch_directory):
    """Overlay the blocks of `page_result` on a simulated scan of `original_page`, and return `count_aligned_words`.

    The result also has the keys "pages" (1) and "seconds", the time that `build_page_result` takes to place lines.
    """
    scan_path = scratch_directory / "scan.jpg"
    output_path = scratch_directory / "result"
    skew_matrix = save_simulated_scan(original_page, skew_degrees, scan_path)
    scan = InputDocument(scan_path, None)
    page_box = BoundingBox(*original_page.rect)
    blocks = []
    for block in page_result.blocks:
        box = block.box and to_relative_box(BoundingBox(*pymupdf.Rect(block.box) * skew_matrix), page_box)
        blocks.append(replace(block, source="model", box=box, lines=None))
    validation = PageValidation(worker.handle_request(RenderPage(scan, 1, image_processor, 0)), blocks, {})
    _ = validation.issues  # Fills the cached property, so that validation is not timed.
    start_time = time.perf_counter()
    scan_result = build_page_result(1, validation)
    timing = Counter(pages=1, seconds=time.perf_counter() - start_time)
    assert worker.handle_request(OverlayTextLayer(scan, output_path, range(1, 2), (scan_result,))) == 1
    searchable_page = pymupdf.open(output_path, filetype="pdf")[0]
    return count_aligned_words(original_page, page_result, skew_matrix, searchable_page) + timing


def print_alignment_counts(label, counts):
    """Print one line for `counts`, a sum of results of `measure_page_alignment`."""
    summaries = (
        f"{counts[category]:5} {category} words, {counts[category, 'line'] / counts[category]:6.1%} on their line and "
        f"{counts[category, 'word'] / counts[category]:6.1%} on the word"
        for category in ("other", "table")
        if counts[category]
    )
    print(f"{label:48} {counts['seconds'] / counts['pages']:.3f} s per page; {'; '.join(summaries)}", flush=True)


def print_alignment_report(samples, results_directory, image_processor, skew_degrees):
    """Print the alignment of each born-digital sample's saved result, and totals for the tuning and held-out splits."""
    worker = RenderWorker()
    counts_by_split = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as scratch_directory:
        for sample in (sample for sample in samples if sample.category == DIGITAL_CATEGORY):
            document = pymupdf.open(CORPUS_DIRECTORY / sample.name)
            counts = Counter()
            for page_result in load_result(results_directory, LONGREAD_VARIANT, sample.name).pages:
                original_page = document[page_result.number - 1]
                counts += measure_page_alignment(
                    original_page, page_result, skew_degrees, worker, image_processor, Path(scratch_directory)
                )
            print_alignment_counts(sample.name, counts)
            counts_by_split["Held out" if sample.is_held_out else "Tuned on"] += counts
    for split_name, counts in counts_by_split.items():
        print_alignment_counts(split_name, counts)
