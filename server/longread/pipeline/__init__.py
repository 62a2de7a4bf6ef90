"""The OCR pipeline: group a document's pages, generate their output, then validate and repair each page."""
