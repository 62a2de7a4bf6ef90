"""The loaded model and the other services that a document or a chat uses."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from longread.common.metrics import Metrics
from longread.common.offload import ThreadOffloader
from longread.runtime.export import DocumentExporter
from longread.runtime.request_metrics import RequestMetricsRecorder
from longread.scheduling.request_limiter import RequestLimiter
from longread.workers.pool import RenderPool
from longread_backends.models.processor import ModelProcessor
from longread_backends.protocol.backend import Backend
from longread_backends.protocol.generation import GenerationChunk, GenerationRequest


@dataclass(frozen=True)
class LoadedModel:
    name: str
    processor: ModelProcessor
    backend: Backend
    window: int | None = None
    revision: str = ""  # changes when the checkpoint's files do
    needs_verification: bool = False  # a default that has never been tested on its released weights


@dataclass(frozen=True)
class Services:
    model: LoadedModel
    request_limiter: RequestLimiter
    worker_pool: RenderPool
    offload: ThreadOffloader
    metrics: Metrics
    exporter: DocumentExporter

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationChunk, None]:
        """Stream the backend's chunks for `request`, and record its metrics."""
        stream = self.model.backend.generate(request)
        recorder = RequestMetricsRecorder(self.metrics, request, self.model.window)
        del request  # so that the pixels are freed once the backend has sent them
        with recorder:
            async with aclosing(stream):
                async for chunk in stream:
                    recorder.record_chunk(chunk)
                    yield chunk
