"""DAN (Document Attention Network): character-level recognition of handwritten pages, with layout tags."""
