"""Measure the accuracy on one long document at each attention window size and page group size."""

from bench import CORPUS_DIRECTORY
from bench.accuracy import metrics
from bench.accuracy.ground_truth import extract_reference_text
from bench.accuracy.report import DISTINCT_NGRAM_SIZES, count_text_layer_coverage, join_block_text, print_table
from bench.accuracy.run import VARIANTS, load_result, read_and_save_documents

DOCUMENT_PATH = CORPUS_DIRECTORY / "digital/manual-calculator-programming.pdf"
PAGE_NUMBERS = range(1, 41)
WINDOW_SIZES = (32, 64, 128, 256, 512, "none")
PAGE_GROUP_SIZES = (2, 5, 10, 20, 40)
_SCORE_HEADERS = ("Words", "Distinct-20", "Distinct-35", "Boundary errors", "Reread pages")


async def run_sweep(
    settings,
    processor,
    results_directory,
    document_path=DOCUMENT_PATH,
    page_numbers=PAGE_NUMBERS,
    window_sizes=WINDOW_SIZES,
    page_group_sizes=PAGE_GROUP_SIZES,
):
    """Read the document at each window size and page group size, and print a table row for each variant."""
    if processor.multi_page_config is None:
        print("Page group sizes: not run, because this model reads one page per request.")
        page_group_sizes = (1,)
    reference_texts = [extract_reference_text(document_path, page_number) for page_number in page_numbers]
    jobs = [(document_path.name, document_path, page_numbers)]
    rows = []
    for window in window_sizes:
        for group_size in page_group_sizes:
            run_directory = results_directory / f"window-{window}-pages-{group_size}"
            run_settings = settings.model_copy(update={"window": window})
            await read_and_save_documents(jobs, run_settings, run_directory, pages_per_pass=group_size)
            for variant in VARIANTS:
                document = load_result(run_directory, variant, document_path.name)
                scores = _score_document(document, document_path, reference_texts, processor.tokenizer)
                rows.append([window, group_size, variant, *scores])
    print_table(["Window", "Page group size", "", *_SCORE_HEADERS], rows)


def _score_document(document, document_path, reference_texts, tokenizer):
    """Return the values of `_SCORE_HEADERS` for the result `document`."""
    counts = count_text_layer_coverage(document_path, document.pages)
    token_ids = tokenizer.encode(join_block_text(document.pages)).ids
    page_texts = [join_block_text([page]) for page in document.pages]
    return [
        counts["words", "model"] / counts["words"],
        *(metrics.compute_distinct_n(token_ids, ngram_size) for ngram_size in DISTINCT_NGRAM_SIZES),
        metrics.count_page_boundary_errors(page_texts, reference_texts),
        document.usage.reread_pages,
    ]
