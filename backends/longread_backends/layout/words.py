"""The words of a page's text layer."""

import re
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from longread_backends.layout.geometry import BoundingBox

RIGHT_TO_LEFT_PATTERN = re.compile("[\u0590-\u08ff]")


class Word(NamedTuple):
    """A whitespace-delimited word of a text layer. Its box is in fractions of the page."""

    text: str
    box: BoundingBox
    line_index: int


type Words = tuple[Word, ...]  # in content stream order


def group_words_by_line(words: Iterable[Word]) -> list[tuple[BoundingBox, list[Word]]]:
    """Return the enclosing box and the words of each group of consecutive `words` with the same `line_index`."""
    lines = (list(line) for _, line in groupby(words, lambda word: word.line_index))
    return [(BoundingBox.enclosing_bbox(word.box for word in line), line) for line in lines]


def join_words(words: Iterable[Word]) -> str:
    """Join `words` with spaces within a line, and with a newline wherever `line_index` changes."""
    return "\n".join(" ".join(word.text for word in line) for _, line in groupby(words, lambda word: word.line_index))
