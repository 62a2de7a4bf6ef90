"""The arguments that an engine is started with."""

from dataclasses import dataclass
from typing import Literal

from longread_backends.models.checkpoint import Checkpoint

type DtypeName = Literal["auto", "int8", "bfloat16", "float32"]
type AttentionBackendName = Literal["auto", "triton", "flashinfer"]


@dataclass(frozen=True)
class EngineArgs:
    """The checkpoint to load, and the attention window, device, dtype and kernels to run it with."""

    checkpoint: Checkpoint
    window: int | None  # The R-SWA window in tokens, or None for full attention.
    device: str = "auto"
    dtype: DtypeName = "auto"
    attention_backend: AttentionBackendName = "auto"
