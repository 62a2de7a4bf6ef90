"""DAN's layout metrics. `pairs` holds (prediction, reference) pairs, each a list of `DecodedSymbol` with its tags."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise, zip_longest
from statistics import fmean

import networkx

from bench.accuracy.published_metrics import compute_cer
from longread_backends.models.dan.tags import READ_GRAMMAR, repair_tags

# Per page. The exact search takes exponential time, so the best distance at the timeout is used.
_GRAPH_EDIT_TIMEOUT_SECONDS = 10
_CER_THRESHOLDS = [step / 20 for step in range(1, 11)]


@dataclass(eq=False)
class LayoutRegion:
    """A node of the layout tree: the content between an opening tag and its closing tag."""

    tag: str
    confidence: float = 0  # The mean probability of its two tags.
    text: str = ""  # Includes the text of its descendants, without their tags.
    children: list = field(default_factory=list)

    def list_descendants(self):
        return [region for child in self.children for region in (child, *child.list_descendants())]


def build_region_tree(symbols, grammar):
    """Repair the tags of `symbols` by `grammar`, and return the root of their `LayoutRegion` tree."""
    open_regions = [LayoutRegion("root")]
    for text, probability in repair_tags(symbols, grammar).symbols:
        if text in grammar.parent_tags:
            region = LayoutRegion(text, probability / 2)
            open_regions[-1].children.append(region)
            open_regions.append(region)
        elif text.lower() in grammar.parent_tags:
            open_regions.pop().confidence += probability / 2
        else:
            for region in open_regions:
                region.text += text
    return open_regions[0]


def _build_layout_graph(root):
    """Return a graph with edges from each region to its children and its next sibling. It is empty for no `root`."""
    graph = networkx.DiGraph()
    for region in [root, *root.list_descendants()] if root else ():
        graph.add_node(region, tag=region.tag)
        graph.add_edges_from([*((region, child) for child in region.children), *pairwise(region.children)])
    return graph


def _count_nodes_and_edges(graph):
    return graph.number_of_nodes() + graph.number_of_edges()


def compute_loer(pairs, grammar):
    """Return the layout ordering error rate: the total graph edit distance over the size of the reference graphs.

    With `READ_GRAMMAR`, the distance is computed page by page.
    """
    total_distance = total_size = 0
    for pair in pairs:
        predicted, reference = (build_region_tree(symbols, grammar) for symbols in pair)
        total_size += _count_nodes_and_edges(_build_layout_graph(reference))
        is_paged = grammar is READ_GRAMMAR
        root_pairs = zip_longest(predicted.children, reference.children) if is_paged else [(predicted, reference)]
        for roots in root_pairs:
            graphs = [*map(_build_layout_graph, roots)]
            distance = networkx.graph_edit_distance(
                *graphs, node_match=lambda a, b: a == b, timeout=_GRAPH_EDIT_TIMEOUT_SECONDS
            )
            total_distance += sum(map(_count_nodes_and_edges, graphs)) if distance is None else distance
    return total_distance / total_size


def compute_map_cer(pairs, grammar):
    """Return mAP_CER: the average precision over CER thresholds, weighted by the reference regions of each tag."""
    scores = []
    weights = []
    for pair in pairs:
        predicted, reference = (build_region_tree(symbols, grammar).list_descendants() for symbols in pair)
        for tag in {region.tag for region in reference}:
            ranked = sorted((region for region in predicted if region.tag == tag), key=lambda x: -x.confidence)
            texts = [region.text for region in reference if region.tag == tag]
            scores.append(fmean(_compute_average_precision(ranked, texts, max_cer) for max_cer in _CER_THRESHOLDS))
            weights.append(len(texts))
    return fmean(scores, weights)


def _compute_average_precision(ranked_regions, reference_texts, max_cer):
    """Return the interpolated average precision. A region is a hit if an unmatched reference is within `max_cer`."""
    unmatched_texts = [*reference_texts]
    hits = []
    for region in ranked_regions:
        candidates = ((compute_cer([(region.text, text)]), text) for text in unmatched_texts)
        cer, nearest_text = min(candidates, default=(1, None))
        hits.append(cer <= max_cer)
        if hits[-1]:
            unmatched_texts.remove(nearest_text)
    precisions = [hit_count / rank for rank, hit_count in enumerate(accumulate(hits), 1)]
    return sum(max(precisions[index:]) for index, is_hit in enumerate(hits) if is_hit) / len(reference_texts)


def compute_pper(predictions, grammar):
    """Return the post-processing edition rate: tag repairs per predicted tag, as DAN's own code counts them."""
    tag_count = sum(symbol.text.lower() in grammar.parent_tags for symbols in predictions for symbol in symbols)
    return sum(repair_tags(symbols, grammar).edit_count for symbols in predictions) / max(1, tag_count)
