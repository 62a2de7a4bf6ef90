"""Host-to-device copies that do not wait for the work queued on the device."""

import numpy as np
import torch
from torch import Tensor


def copy_to_device(array: np.ndarray, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Return `array` as a tensor on `device`. On CUDA the copy is asynchronous.

    With `out`, copy to `out[:len(array)]` and return that view. Otherwise a CPU tensor shares the memory of `array`.
    """
    tensor = torch.from_numpy(array)
    is_cuda = device.type == "cuda"
    if is_cuda:  # A copy from pageable memory would block.
        tensor = torch.empty_like(tensor, pin_memory=True)
        tensor.numpy()[...] = array  # `Tensor.copy_` would wake a thread on every core and leave them spinning.
    if out is None:
        return tensor.to(device, non_blocking=is_cuda)
    return out[: len(array)].copy_(tensor, non_blocking=is_cuda)
