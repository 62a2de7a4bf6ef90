"""Text, reading order and table metrics. They share no code with Longread's own validation."""

import re
import unicodedata
from collections import Counter

from docling_metrics_table.docling_metrics_table import TableMetric, TableMetricHTMLInputSample, TableMetricKind
from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

_CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = re.compile(rf"[{_CJK_RANGES}]|[^\W\d_{_CJK_RANGES}]+")
_NUMBER_PATTERN = re.compile(r"\d+(?:[.,]\d+)*")
_MIN_PARAGRAPH_MATCH_PERCENT = 70
_MIN_PARAGRAPH_CHARS = 10  # Shorter paragraphs do not count toward the reading order.
_PARAGRAPH_PREFIX_CHARS = 200  # A paragraph is located by a prefix of this length.
_TEDS_CANDIDATE_COUNT = 2  # Predicted tables that are scored against each reference table.


def normalize_text(text):
    """Return `text` in NFKC and case-folded, without LaTeX commands and syntax or end-of-line hyphenation."""
    text = re.sub(r"\\[a-zA-Z]+", " ", re.sub(r"(?<=[^\W\d])[-\xad]\n", "", text))
    return unicodedata.normalize("NFKC", re.sub(r"[$^_{}]", "", text)).casefold()


def extract_alphanumerics(text):
    return "".join(filter(str.isalnum, normalize_text(text)))


def count_words(text):
    """Return a Counter of the normalized words of `text`. Each Han or kana character is a word."""
    return Counter(_WORD_PATTERN.findall(normalize_text(text)))


def count_numbers(text):
    """Return a Counter of the numbers in `text`, ignoring the spaces that models may put around a separator."""
    return Counter(_NUMBER_PATTERN.findall(re.sub(r"(?<=\d) ([.,]) (?=\d)", r"\1", normalize_text(text))))


def compute_edit_distance(text, reference_text):
    """Return the normalized Levenshtein distance, from 0 to 1, between the two texts' letters and digits."""
    return Levenshtein.normalized_distance(extract_alphanumerics(text), extract_alphanumerics(reference_text))


def compute_reading_order_distance(text, reference_paragraphs):
    """Return the normalized edit distance between the order of `reference_paragraphs` and their order in `text`."""
    output = extract_alphanumerics(text)
    paragraphs = [x for x in map(extract_alphanumerics, reference_paragraphs) if len(x) >= _MIN_PARAGRAPH_CHARS]
    prefixes = [paragraph[:_PARAGRAPH_PREFIX_CHARS] for paragraph in paragraphs]
    matches = [
        fuzz.partial_ratio_alignment(prefix, output, score_cutoff=_MIN_PARAGRAPH_MATCH_PERCENT) for prefix in prefixes
    ]
    offsets_and_indices = sorted((match.dest_start, index) for index, match in enumerate(matches) if match)
    return Levenshtein.normalized_distance([index for _, index in offsets_and_indices], list(range(len(paragraphs))))


def compute_word_f1(text, reference_text):
    """Return the F1 score between the two texts' multisets of words and numbers."""
    predicted, reference = (count_words(x) + count_numbers(x) for x in (text, reference_text))
    return 2 * (predicted & reference).total() / (predicted.total() + reference.total() or 1)


def compute_teds(tables, reference_tables, *, structure_only):
    """Return, for each HTML table in `reference_tables`, the best TEDS among the `tables` with the closest words."""
    metric = TableMetric([TableMetricKind.TEDS])

    def score_table(table, reference):
        sample = TableMetricHTMLInputSample(
            id="", html_a=_normalize_table(table), html_b=_normalize_table(reference), structure_only=structure_only
        )
        return max(0, metric.evaluate_sample(sample).teds.teds)

    def score_best_table(reference):
        ranked_tables = sorted(tables, key=lambda table: -compute_word_f1(_strip_tags(table), _strip_tags(reference)))
        return max((score_table(table, reference) for table in ranked_tables[:_TEDS_CANDIDATE_COUNT]), default=0)

    return [score_best_table(reference) for reference in reference_tables]


def compute_distinct_n(token_ids, ngram_size):
    """Return the ratio of distinct n-grams to all n-grams, or None if `token_ids` is shorter than `ngram_size`."""
    ngrams = [tuple(token_ids[start : start + ngram_size]) for start in range(len(token_ids) - ngram_size + 1)]
    return len(set(ngrams)) / len(ngrams) if ngrams else None


def count_page_boundary_errors(page_texts, reference_texts):
    """Count the pages whose text has a higher word F1 with another page's reference than with its nonempty own."""
    scores = [[compute_word_f1(text, reference_text) for reference_text in reference_texts] for text in page_texts]
    return sum(row[index] < max(row) for index, row in enumerate(scores) if reference_texts[index].strip())


def _strip_tags(table_html):
    return re.sub("<[^<>]+>", " ", table_html)


def _normalize_table(table_html):
    """Remove header markup and the whitespace around tags, in which the sources of tables differ."""
    table_html = re.sub(r"</?t(?:head|body)>", "", re.sub(r"<(/?)th\b", r"<\1td", table_html))
    return re.sub(r"\s*(<[^<>]+>)\s*", r"\1", table_html)
