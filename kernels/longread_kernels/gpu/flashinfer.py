"""Operators that use FlashInfer for the decoder's causal attention, and Triton for everything else."""

import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from longread_kernels.attention_metadata import AttentionMetadata
from longread_kernels.flashinfer_metadata import build_flashinfer_metadata
from longread_kernels.gpu import TritonOperators
from longread_kernels.gpu.tiling import GpuProperties

_WORKSPACE_BYTES = 256 << 20
_SUPPORTED_HEAD_DIMS = (64, 128, 256)  # FlashInfer's kernels load a complete head only at these sizes.
_PAGE_SIZE = 1  # Each KV cache slot is one FlashInfer page.


class FlashInferOperators(TritonOperators):
    """`TritonOperators` with FlashInfer's paged prefill kernel for causal attention."""

    name = "FlashInfer and Triton"
    supports_cuda_graph = False  # FlashInfer's `plan` runs on the host.

    def __init__(self, device: torch.device, dtype: torch.dtype, gpu: GpuProperties) -> None:
        super().__init__(device, dtype, gpu)
        workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        # The "fa3" backend does not accept a custom mask.
        self._wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
        self._planned_metadata: AttentionMetadata | None = None

    def compute_attention(self, metadata: AttentionMetadata, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Run attention in FlashInfer, calling `plan` only if `metadata` is not the object of its previous plan.

        A non-causal batch, whose `slot_mapping` is empty, and an unsupported head size fall back to Triton.
        """
        if not len(metadata.slot_mapping) or keys.shape[2] not in _SUPPORTED_HEAD_DIMS:
            return super().compute_attention(metadata, queries, keys, values)
        if metadata is not self._planned_metadata:
            *indices, mask = build_flashinfer_metadata(metadata)
            sizes = queries.shape[1], keys.shape[1], keys.shape[2], _PAGE_SIZE
            self._wrapper.plan(*indices, *sizes, custom_mask=mask, causal=mask is None, q_data_type=self.dtype)
            self._planned_metadata = metadata
        out: Tensor = self._wrapper.run(queries, (keys[:, None], values[:, None]))
        return out.flatten(1)
