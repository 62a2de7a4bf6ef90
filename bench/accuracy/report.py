"""Print the tables of docs/accuracy.md from the results that `read_and_save_documents` saved."""

import json
import re
from collections import Counter, defaultdict
from statistics import fmean

from markdown_it import MarkdownIt

from bench import CORPUS_DIRECTORY
from bench.accuracy import metrics, published_metrics
from bench.accuracy.documents import DIGITAL_CATEGORY
from bench.accuracy.ground_truth import extract_reference_text, load_ground_truth
from bench.accuracy.run import BARE_MODEL_VARIANT, LONGREAD_VARIANT, VARIANTS, load_result
from longread_backends.layout.blocks import NON_BODY_BLOCK_TYPES

DISTINCT_NGRAM_SIZES = (20, 35)
_NON_LATIN_LANGUAGES = ("arabic", "chinese", "hebrew", "japanese")  # As they occur in file names.
_INACCURATE_EDIT_DISTANCE = 0.3  # A page above this should be flagged.
_ACCURATE_EDIT_DISTANCE = 0.1  # A page below this should not be flagged.
# Maps a column header to its metric and the format that the metric compares.
_PUBLISHED_METRICS = {
    "CER": (published_metrics.compute_cer, "text"),
    "WER": (published_metrics.compute_wer, "text"),
    "NED": (published_metrics.compute_ned, "text"),
    "NTED": (published_metrics.compute_nted, "markdown"),
}


def join_block_text(pages, block_filter=lambda block: True):
    """Return the text of the blocks of `pages` that `block_filter` accepts, joined by line breaks."""
    return "\n".join(_format_block_text(block) for page in pages for block in page.blocks if block_filter(block))


def _format_block_text(block):
    """Return the block's marker and text. In a formula, remove the spaces that models put between digits."""
    if block.type == "formula":
        return re.sub(r"(?<=[\d.]) (?=[\d.])", "", block.text)
    return f"{block.marker or ''} {block.text}"


def _join_comparable_text(pages, ground_truth):
    """Return the text of `pages`, without figures and non-body blocks if `ground_truth` covers only the body."""
    excluded_types = (*NON_BODY_BLOCK_TYPES, "figure") if ground_truth.is_body_only else ()
    return join_block_text(pages, lambda block: block.type not in excluded_types)


def print_table(header, rows):
    """Print a Markdown table and a blank line. Floats get three decimals, and None is an empty cell."""
    all_rows = (header, ["---"] * len(header), *rows)
    print(*("| " + " | ".join(map(_format_cell, row)) + " |" for row in all_rows), "", sep="\n")


def _format_cell(value):
    if value is None:
        return ""
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def count_text_layer_coverage(path, pages, *, include_invisible=False):
    """Return a Counter of how much of the text layer of the PDF at `path` occurs in the result `pages`.

    For each unit, "words" or "numbers", `unit` is the text layer's total, `(unit, "all")` those that occur in any
    block, and `(unit, "model")` those in the model's blocks. "copied_words" are the "output_words" not from the model.
    """
    counts = Counter(pages=len(pages))
    for page in pages:
        reference_text = extract_reference_text(path, page.number, include_invisible=include_invisible)
        output_text = join_block_text([page])
        model_text = join_block_text([page], lambda block: block.source == "model")
        copied_text = join_block_text([page], lambda block: block.source != "model")
        for unit, count_units in (("words", metrics.count_words), ("numbers", metrics.count_numbers)):
            reference_counts = count_units(reference_text)
            counts[unit] += reference_counts.total()
            counts[unit, "all"] += (reference_counts & count_units(output_text)).total()
            counts[unit, "model"] += (reference_counts & count_units(model_text)).total()
        counts["output_words"] += metrics.count_words(output_text).total()
        counts["copied_words"] += metrics.count_words(copied_text).total()
        counts["ok"] += page.status in ("ok", "blank")
    return counts


def print_born_digital_coverage(samples, results_directory):
    """Print the recall of the text layers' words and numbers, by document, script and split."""
    counts_by_group = defaultdict(lambda: defaultdict(Counter))
    for sample in (sample for sample in samples if sample.category == DIGITAL_CATEGORY):
        path = CORPUS_DIRECTORY / sample.name
        script = "Other scripts" if any(name in sample.name for name in _NON_LATIN_LANGUAGES) else "Latin script"
        for variant in VARIANTS:
            pages = load_result(results_directory, variant, sample.name).pages
            counts = count_text_layer_coverage(path, pages)
            for group in (sample.name.split("/")[1], script, "Held out" if sample.is_held_out else "Tuned on", "All"):
                counts_by_group[group][variant] += counts
            counts_with_invisible = count_text_layer_coverage(path, pages, include_invisible=True)
            counts_by_group["All, with invisible lines"][variant] += counts_with_invisible
    rows = []
    for group in sorted(counts_by_group, key=lambda name: (name.endswith(".pdf"), name)):
        bare_counts = counts_by_group[group][BARE_MODEL_VARIANT]
        longread_counts = counts_by_group[group][LONGREAD_VARIANT]
        columns = ((bare_counts, "all"), (longread_counts, "model"), (longread_counts, "all"))
        recalls = (
            f"{counts[unit, source] / counts[unit]:.1%}" for unit in ("words", "numbers") for counts, source in columns
        )
        copied_ratio = longread_counts["copied_words"] / longread_counts["output_words"]
        rows.append([group, longread_counts["pages"], *recalls, f"{copied_ratio:.1%}", longread_counts["ok"]])
    headers = (f"{unit}: {name}" for unit in ("Words", "Numbers") for name in ("bare", "model's blocks", "all blocks"))
    print_table(["", "Pages", *headers, "Words copied", "ok"], rows)


def compute_sample_scores(sample, document, tokenizer):
    """Return {metric name: list of scores} for the result `document`. The table metrics have a score per table."""
    ground_truth = load_ground_truth(sample)
    scores = {}
    if ground_truth.paragraphs:
        text = _join_comparable_text(document.pages, ground_truth)
        reference_text = "\n".join(ground_truth.paragraphs)
        scores["Text"] = [metrics.compute_edit_distance(text, reference_text)]
        scores["Order"] = [metrics.compute_reading_order_distance(text, ground_truth.paragraphs)]
        scores["Word F1"] = [metrics.compute_word_f1(text, reference_text)]
    html_text = "".join(MarkdownIt().enable("table").render(page.markdown) for page in document.pages)
    tables = re.findall(r"(?s)<table>.*?</table>", html_text)
    for name, structure_only in (("TEDS", False), ("TEDS-S", True)):
        scores[name] = metrics.compute_teds(tables, ground_truth.tables, structure_only=structure_only)
    token_ids = tokenizer.encode(join_block_text(document.pages)).ids
    for ngram_size in DISTINCT_NGRAM_SIZES:
        distinct_ratio = metrics.compute_distinct_n(token_ids, ngram_size)
        scores[f"Distinct-{ngram_size}"] = [distinct_ratio] if distinct_ratio else []
    return scores


def _format_variant_scores(values, name, compute_score):
    """Return "BARE / LONGREAD", each `compute_score(values[name, variant])`. A variant with no values is omitted."""
    return " / ".join(f"{compute_score(values[name, variant]):.2f}" for variant in VARIANTS if values[name, variant])


def print_scores_by_category(samples, results_directory, tokenizer):
    """Print the means of `compute_sample_scores` by category, with Chinese documents in rows of their own."""
    scores_by_category = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        language_suffix = ", Chinese" if re.search("-zh|-mixed", sample.name) else ""
        scores = scores_by_category[sample.category + language_suffix]
        for variant in VARIANTS:
            document = load_result(results_directory, variant, sample.name)
            for name, values in compute_sample_scores(sample, document, tokenizer).items():
                scores[name, variant] += values
        scores["pages"] += sample.page_numbers
    metric_names = ("Text", "Order", "Word F1", "TEDS", "TEDS-S", "Distinct-20", "Distinct-35")
    rows = (
        [category, len(scores["pages"]), *(_format_variant_scores(scores, name, fmean) for name in metric_names)]
        for category, scores in scores_by_category.items()
    )
    print_table([" / ".join(VARIANTS), "Pages", *metric_names], rows)


def print_published_metrics(samples, results_directory):
    """Print CER, WER, NED and NTED of whole documents, by category. NTED needs ground truth in Markdown."""
    pairs_by_category = defaultdict(lambda: defaultdict(list))
    for sample in samples:
        ground_truth = load_ground_truth(sample)
        if not ground_truth.paragraphs:
            continue
        markdown_path = (CORPUS_DIRECTORY / sample.name).with_suffix(".md")
        pairs = pairs_by_category[sample.category]
        for variant in VARIANTS:
            document = load_result(results_directory, variant, sample.name)
            texts = _join_comparable_text(document.pages, ground_truth), "\n".join(ground_truth.paragraphs)
            pairs["text", variant].append(tuple(" ".join(text.split()) for text in texts))
            if markdown_path.exists():
                pairs["markdown", variant].append((document.markdown, markdown_path.read_text(encoding="utf-8")))
    rows = []
    for category, pairs in pairs_by_category.items():
        cells = [_format_variant_scores(pairs, format, metric) for metric, format in _PUBLISHED_METRICS.values()]
        rows.append([category, *cells])
    print_table([" / ".join(VARIANTS), *_PUBLISHED_METRICS], rows)


def _iter_distances_and_flags(samples, results_directory, variant):
    """Yield (edit distance, whether the status is not "ok") for each one-page sample that has ground-truth text."""
    for sample in (sample for sample in samples if len(sample.page_numbers) == 1):
        ground_truth = load_ground_truth(sample)
        if ground_truth.paragraphs:
            (page,) = load_result(results_directory, variant, sample.name).pages
            text = _join_comparable_text([page], ground_truth)
            yield metrics.compute_edit_distance(text, "\n".join(ground_truth.paragraphs)), page.status != "ok"


def print_flagged_page_counts(samples, results_directory):
    """Print how many of the inaccurate pages and of the accurate pages are flagged, by variant and split."""
    rows = []
    for variant in VARIANTS:
        for is_held_out, split_name in ((False, "tuned on"), (True, "held out")):
            split_samples = [sample for sample in samples if sample.is_held_out == is_held_out]
            outcomes = list(_iter_distances_and_flags(split_samples, results_directory, variant))
            inaccurate_flags = [is_flagged for distance, is_flagged in outcomes if distance > _INACCURATE_EDIT_DISTANCE]
            accurate_flags = [is_flagged for distance, is_flagged in outcomes if distance < _ACCURATE_EDIT_DISTANCE]
            cells = [f"{sum(flags)} of {len(flags)}" for flags in (inaccurate_flags, accurate_flags)]
            rows.append([f"{variant}, {split_name}", len(outcomes), *cells])
    inaccurate_header = f"Flagged, of those over {_INACCURATE_EDIT_DISTANCE}"
    accurate_header = f"Flagged, of those under {_ACCURATE_EDIT_DISTANCE}"
    print_table(["", "Pages", inaccurate_header, accurate_header], rows)


def print_page_boundary_errors(samples, results_directory):
    """Print, for the multi-page samples, how many pages match another page's text layer better than their own."""
    counts = Counter()
    for sample in (sample for sample in samples if len(sample.page_numbers) > 1):
        path = CORPUS_DIRECTORY / sample.name
        reference_texts = [extract_reference_text(path, page_number) for page_number in sample.page_numbers]
        counts["pages"] += len(reference_texts)
        for variant in VARIANTS:
            pages = load_result(results_directory, variant, sample.name).pages
            page_texts = [join_block_text([page]) for page in pages]
            counts[variant] += metrics.count_page_boundary_errors(page_texts, reference_texts)
    print_table(["Pages", *VARIANTS], [[counts["pages"], *(counts[variant] for variant in VARIANTS)]])


def run_olmocr_unit_tests(samples, results_directory):
    """Run olmOCR-bench's unit tests with its own code, and print the passes by type. Math tests need a browser."""
    from olmocr.bench.tests import load_single_test
    from playwright.sync_api import Error as PlaywrightError

    sample_names = {sample.name for sample in samples}
    counts_by_type = defaultdict(Counter)
    test_lines = (CORPUS_DIRECTORY / "truth/olmocr-bench/tests.jsonl").read_text(encoding="utf-8").splitlines()
    for test_spec in map(json.loads, test_lines):
        sample_name = "truth/olmocr-bench/pdfs/" + test_spec["pdf"]
        if sample_name not in sample_names:
            continue
        try:
            test = load_single_test(test_spec)
        except PlaywrightError:
            counts_by_type[test_spec["type"]]["Not run"] += 1
            continue
        counts_by_type[test.type]["Run"] += 1
        for variant in VARIANTS:
            page = load_result(results_directory, variant, sample_name).pages[test.page - 1]
            counts_by_type[test.type][variant] += test.run(page.markdown)[0]
    columns = ("Run", "Not run", *VARIANTS)
    rows = [[test_type, *(counts[column] for column in columns)] for test_type, counts in counts_by_type.items()]
    print_table(["olmOCR-bench", *columns], rows)
