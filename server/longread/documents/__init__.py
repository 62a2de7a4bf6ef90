"""Open files, render pages and extract text layers. PyMuPDF and image decoders run only in worker processes."""
