"""Benchmarks. Run each from the checkout, as `python -m bench.NAME`; docs/performance.md gives their methods."""

from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
CORPUS_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "corpus"
# Unlimited-OCR's released config and tokenizer, its recorded outputs, and their source PDFs.
UNLIMITED_OCR_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "unlimited-ocr"
# Written by `bench.export`, for a machine that lacks the directories above or PyMuPDF.
EXPORT_DIRECTORY = REPOSITORY_ROOT / "exported"
