"""The interface that both engines implement."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from longread_backends.protocol.generation import GenerationChunk, GenerationRequest


@dataclass(frozen=True)
class BackendStats:
    """A snapshot of a backend's load."""

    running_request_count: int = 0
    waiting_request_count: int = 0
    kv_token_count: int = 0  # token slots in the allocated KV blocks
    kv_cache_usage: float = 0  # the allocated fraction of the KV cache; the maximum if there are several caches


class Backend(Protocol):
    """An inference engine that generates tokens for concurrent requests."""

    async def start(self) -> int:
        """Load the model, and return the maximum useful number of concurrent requests."""

    def describe_device(self) -> str:
        """Describe the hardware, dtype and kernels, or the remote server, that run the model. Call after `start`."""

    def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationChunk, None]:
        """Stream the output for `request`. The last chunk has `finish_info`.

        Closing the generator cancels the request and frees its KV blocks.
        """

    def is_healthy(self) -> bool:
        """Return whether the backend can currently serve requests."""

    def get_stats(self) -> BackendStats: ...

    async def aclose(self) -> None:
        """Stop the backend and release its resources."""
