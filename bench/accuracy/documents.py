"""The benchmark's documents. The rules that select pages and the held-out split were fixed before any tuning."""

import csv
from typing import NamedTuple

from bench import CORPUS_DIRECTORY

DIGITAL_CATEGORY = "digital"
_MAX_PAGES_PER_DIGITAL_DOCUMENT = 5


class CorpusSample(NamedTuple):
    """A corpus document and the pages of it that are scored."""

    name: str  # The path relative to `CORPUS_DIRECTORY`.
    page_numbers: tuple[int, ...]
    is_held_out: bool  # No threshold was tuned on this document.

    @property
    def category(self):
        """`DIGITAL_CATEGORY`, or the name of the document's directory under truth/."""
        return self.name.removeprefix("truth/").split("/")[0]


def list_corpus_samples():
    """Return the born-digital documents and those with ground truth, sorted by name. Every second one is held out."""
    with (CORPUS_DIRECTORY / "MANIFEST.tsv").open(encoding="utf-8") as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if row["pages"]]
    documents = sorted(
        (row["file"], int(row["pages"])) for row in rows if row["file"].startswith((DIGITAL_CATEGORY, "truth"))
    )
    return [
        CorpusSample(name, _select_page_numbers(name, page_count), is_held_out=index % 2 == 1)
        for index, (name, page_count) in enumerate(documents)
    ]


def _select_page_numbers(name, page_count):
    """Return evenly spaced page numbers for a long born-digital document, and all page numbers for any other."""
    sample_count = _MAX_PAGES_PER_DIGITAL_DOCUMENT
    if name.startswith(DIGITAL_CATEGORY) and page_count > sample_count:
        return tuple(1 + page_count * (2 * index + 1) // (2 * sample_count) for index in range(sample_count))
    return tuple(range(1, page_count + 1))
