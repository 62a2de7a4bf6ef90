"""The decisions of a page repair: which regions to retry, which output to keep, and what to copy from the text layer.

Everything here is synchronous and does no I/O; `longread.pipeline.page_repair` sends the requests. Boxes are in
fractions of the upright page unless a docstring says otherwise.
"""
