"""Draft proposal for speculative decoding, from text layers, predicted outputs and n-gram lookup. No torch."""
