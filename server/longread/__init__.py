"""Longread reads PDFs and images with an OCR model: `longread.read("book.pdf").markdown`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from longread.common.errors import InputError, LongreadError
    from longread.common.result import Document, Page
    from longread.reader.sync_reader import Reader, export, read

__all__ = ["Document", "InputError", "LongreadError", "Page", "Reader", "export", "read"]

# Loaded on first use, so that `longread --help` and the worker processes start at once.
_MODULES_BY_EXPORT = {
    "Document": "common.result",
    "InputError": "common.errors",
    "LongreadError": "common.errors",
    "Page": "common.result",
    "Reader": "reader.sync_reader",
    "export": "reader.sync_reader",
    "read": "reader.sync_reader",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES_BY_EXPORT[name]}"), name)
