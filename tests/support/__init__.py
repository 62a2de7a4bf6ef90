import pytest

from bench import CORPUS_DIRECTORY, REPOSITORY_ROOT, UNLIMITED_OCR_DIRECTORY

SAMPLE_PDF_PATH = REPOSITORY_ROOT / "examples" / "sample.pdf"
GRANITE_MODEL_ID = "ibm-granite/granite-docling-258M"

needs_corpus = pytest.mark.skipif(
    not CORPUS_DIRECTORY.is_dir(), reason="the corpus of real documents is not beside the checkout"
)
needs_recordings = pytest.mark.skipif(
    not UNLIMITED_OCR_DIRECTORY.is_dir(), reason="Unlimited-OCR's files are not beside the checkout"
)
