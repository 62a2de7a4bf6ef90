"""Inference backends and the models that they run: prompts and images in, generated tokens out."""
