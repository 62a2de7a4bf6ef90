"""The metrics of the KOSMOS-2.5, DocOwl2 and DAN papers. `pairs` holds (prediction, reference) pairs of strings."""

import re
from statistics import fmean

from apted import APTED
from apted.helpers import Tree
from lxml import html
from markdown_it import MarkdownIt
from rapidfuzz.distance import Levenshtein

_PUNCTUATION_PATTERN = re.compile(r"""([][{}/\\()"'&+*=<>?.;:,!\-—_€#%°])""")
_ANLS_DISTANCE_THRESHOLD = 0.5  # A prediction at this normalized distance or more scores 0.


def normalize_transcription(text):
    """Remove DAN's tags from `text`, and collapse repeated spaces and repeated line breaks."""
    return re.sub(r"( |\n)\1+", r"\1", re.sub("[Ⓐ-ⓩ]", "", text)).strip()


def _compute_error_rate(pairs, tokenize):
    """Return the total edit distance over the total reference length, in the units that `tokenize` produces."""
    pairs = [[tokenize(normalize_transcription(text)) for text in pair] for pair in pairs]
    return sum(Levenshtein.distance(*pair) for pair in pairs) / max(1, sum(len(reference) for _, reference in pairs))


def compute_cer(pairs):
    """Return the character error rate of all `pairs` together."""
    return _compute_error_rate(pairs, str)


def compute_wer(pairs):
    """Return the word error rate of all `pairs` together. Each punctuation mark counts as a word."""
    return _compute_error_rate(pairs, lambda text: _PUNCTUATION_PATTERN.sub(r" \1 ", text).split())


def compute_anls(pairs):
    """Return the average normalized Levenshtein similarity. Each reference is a list of accepted strings."""

    def score_prediction(prediction, reference):
        distance = Levenshtein.normalized_distance(*(" ".join(x.lower().split()) for x in (prediction, reference)))
        return 1 - distance if distance < _ANLS_DISTANCE_THRESHOLD else 0

    return fmean(
        max(score_prediction(prediction, reference) for reference in references) for prediction, references in pairs
    )


def compute_ned(pairs):
    """Return KOSMOS-2.5's NED: the mean of 1 minus the normalized edit distance, so higher is better."""
    return fmean(Levenshtein.normalized_similarity(*pair) for pair in pairs)


def compute_nted(pairs):
    """Return KOSMOS-2.5's NTED for Markdown `pairs`: the mean of 1 minus the normalized tree edit distance.

    The paper specifies no renderer or costs. Here each HTML element and text run is a node, and each edit costs 1.
    """

    def score_pair(pair):
        html_texts = [MarkdownIt().enable("table").render(markdown) for markdown in pair]
        trees = [_build_tree(html.fragment_fromstring(html_text, "body")) for html_text in html_texts]
        return 1 - APTED(*trees).compute_edit_distance() / max(map(_count_nodes, trees))

    return fmean(map(score_pair, pairs))


def _build_tree(element):
    """Convert an lxml `element` to an APTED tree, with a leaf for each nonblank text run."""
    children = _build_text_nodes(element.text)
    for child in element:
        children += [_build_tree(child), *_build_text_nodes(child.tail)]
    return Tree(element.tag, *children)


def _build_text_nodes(text):
    return [Tree(("text", " ".join(text.split())))] if text and text.strip() else []


def _count_nodes(tree):
    return 1 + sum(map(_count_nodes, tree.children))
