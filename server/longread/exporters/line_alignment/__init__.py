"""Align a block's words with the text lines detected in the page image, since models output whole paragraphs."""
