"""The CPU implementation of the one `sgl_kernel` function that the rswa backend needs."""

import torch

from longread_backends.sglang.plugin.cpu import copy_all_layer_kv_cache_cpu


def test_slot_copy_handles_overlapping_sources_and_targets():
    buffers = [torch.randn(6, 2, 4), torch.randn(6, 3).bfloat16()]
    expected = [buffer[[0, 2, 3, 3, 4, 1]] for buffer in buffers]
    addresses = torch.tensor([buffer.data_ptr() for buffer in buffers], dtype=torch.uint64)
    strides = torch.tensor([buffer[0].nbytes for buffer in buffers])
    copy_all_layer_kv_cache_cpu(addresses, strides, torch.tensor([1, 2, 5]), torch.tensor([2, 3, 1]))
    assert all(map(torch.equal, buffers, expected))
