"""Document types: bounding boxes, text lines, words, blocks, and paragraph and table inference."""
