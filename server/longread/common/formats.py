"""The output formats by name. `longread --help` imports this module, so it imports nothing heavy."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

type FormatName = Literal["markdown", "json", "text", "html", "pdf"]


class OutputFormat(NamedTuple):
    suffix: str
    media_type: str


OUTPUT_FORMATS: Mapping[FormatName, OutputFormat] = {
    "markdown": OutputFormat(".md", "text/markdown"),
    "json": OutputFormat(".json", "application/json"),
    "text": OutputFormat(".txt", "text/plain"),
    "html": OutputFormat(".html", "text/html"),
    "pdf": OutputFormat(".pdf", "application/pdf"),
}
