"""References for the attention mask and for image tiling, which share no code with Longread."""

import torch


def build_reference_mask(sequence_length, prefix_length, window):
    """Return the causal [queries, keys] mask of keys in the prefix or among the last `window` positions."""
    query, key = torch.arange(sequence_length)[:, None], torch.arange(sequence_length)
    return (key <= query) & ((key < prefix_length) | (query - key < (window or sequence_length)))


def compute_reference_tiles(image, longest_edge, tile_size):
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    processor = Idefics3ImageProcessorPil(
        size={"longest_edge": longest_edge}, max_image_size={"longest_edge": tile_size}
    )
    return processor([[image]], return_tensors="pt")["pixel_values"]
