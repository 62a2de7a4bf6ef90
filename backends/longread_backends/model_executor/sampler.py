"""Temperature and top-p sampling. A draw depends only on the seed and the position, not on drafts or batching."""

import numpy as np
import torch
from torch import Tensor

from longread_backends.protocol.generation import SamplingParams
from longread_kernels.transfer import copy_to_device


def sample_tokens(logits: Tensor, sampling_params: SamplingParams, first_position: int) -> Tensor:
    """Return int64 token ids [rows] for `logits` [rows, vocab_size]. Row i is at position `first_position + i`."""
    temperature = max(sampling_params.temperature, torch.finfo(logits.dtype).tiny)
    scaled_logits = (logits - logits.amax(-1, keepdim=True)) / temperature
    probs = scaled_logits.softmax(-1)
    if sampling_params.top_p < 1:
        sorted_probs, sorted_indices = probs.sort(descending=True, stable=True)
        is_outside_top_p = sorted_probs.cumsum(-1) - sorted_probs >= sampling_params.top_p
        is_outside_top_p[:, 0] = False
        probs = probs.scatter(-1, sorted_indices, sorted_probs.masked_fill(is_outside_top_p, 0))
    positions = range(first_position, first_position + len(logits))
    seed = sampling_params.seed
    row_seeds = (None if seed is None else (seed % 2**64, position) for position in positions)
    uniform_draws = np.array([[1 - np.random.default_rng(row_seed).random()] for row_seed in row_seeds], np.float32)
    cumulative_probs = probs.cumsum(-1)
    thresholds = copy_to_device(uniform_draws, logits.device) * cumulative_probs[:, -1:]
    token_ids = torch.searchsorted(cumulative_probs, thresholds)
    return token_ids[:, 0].clamp(max=logits.shape[1] - 1)
