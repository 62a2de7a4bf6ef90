"""Page numbers by corpus document, for the speed benchmarks. The lists were fixed first, and are not tuned on."""

from bench import CORPUS_DIRECTORY
from longread.documents.input_document import InputDocument
from longread.workers.messages import RenderPage
from longread.workers.process import RenderWorker

BORN_DIGITAL_PAGES = {
    "digital/paper-olmocr2.pdf": (2, 5),
    "digital/paper-two-column-tables-acl.pdf": (1, 6),
    "digital/manual-calculator-programming.pdf": (8, 20),
    "digital/report-french-transport-plan.pdf": (10, 30),
    "digital/slides-fda-labeling.pdf": (5, 20),
    "digital/book-german-math-geotopo.pdf": (12, 40),
}

EXTRA_BORN_DIGITAL_PAGES = {
    "truth/docling/ibm-redpaper.pdf": (5, 9, 14),
    "digital/federal-register-three-column.pdf": (4, 11),
    "digital/financial-sec-10q-cover.pdf": (1,),
    "truth/icdar2013-tables/eu-001.pdf": (2,),
    "truth/icdar2013-tables/us-004.pdf": (1,),
    "truth/icdar2013-tables/us-033.pdf": (3,),
    "truth/olmocr-bench/pdfs/header-footer-manual.pdf": (1,),
    "truth/olmocr-bench/pdfs/header-footer-paper.pdf": (1,),
    "truth/olmocr-bench/pdfs/multi-column.pdf": (1,),
}

SINGLE_SCAN_PAGE = {"scans/brochure-ccitt.pdf": (1,)}

SCAN_PAGES = {
    "scans/book-chinese.pdf": (2,),
    "scans/book-illustrated-huck-finn.pdf": (1,),
    "scans/brochure-jbig2.pdf": (1,),
    "scans/jpeg2000-image-only.pdf": (1,),
    "scans/skewed-4-degrees.jpg": (1,),
    "truth/olmocr-bench/pdfs/small-page-jpeg2000.pdf": (1,),
    "truth/text/eurotext.tif": (1,),
    "truth/text/unlv-magazine-8087.tif": (1,),
}

EXTRA_SCAN_PAGES = {
    "scans/cfr-two-column.jpg": (1,),
    "scans/irs-instructions-1987.pdf": (2,),
    "scans/multipage-fax-g4.tif": (1,),
    "scans/table-scan-g4.tif": (1,),
    "scans/three-pages-gray.tiff": (2,),
    "truth/omnidocbench/paper-en-tables.jpg": (1,),
    "truth/omnidocbench/slide-en.jpg": (1,),
    "truth/sroie/receipt-100.jpg": (1,),
}


def list_pages(page_numbers_by_document):
    """Return a (document name, page number) pair for each page."""
    return [
        (name, page_number) for name, page_numbers in page_numbers_by_document.items() for page_number in page_numbers
    ]


def render_corpus_page(page, image_processor):
    """Render `page`, a (document name, page number) pair, in this process, and return its `RenderedPage`."""
    name, page_number = page
    return RenderWorker().handle_request(
        RenderPage(InputDocument(CORPUS_DIRECTORY / name, None), page_number, image_processor)
    )
