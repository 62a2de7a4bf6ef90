"""The services and request options that all pipeline stages of one document share."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, replace

from longread.documents.input_document import InputDocument
from longread.runtime.services import Services
from longread.scheduling.page_quota import PageReservation
from longread_backends.models.processor import ModelProcessor
from longread_backends.protocol.generation import GenerationChunk, GenerationRequest


@dataclass(frozen=True)
class PipelineContext:
    """The immutable inputs of one `DocumentPipeline`."""

    services: Services
    input_document: InputDocument
    reservation: PageReservation
    owner: str  # Identifies the client, and is the cache salt of its requests.
    use_draft: bool  # Whether text layers are sent as drafts for speculative decoding.
    embed_figures: bool
    # If set, measure the raw model: disable token bans and repair, and limit each page's output to this many tokens.
    raw_max_tokens_per_page: int | None
    start_time: float  # From `time.perf_counter()`; the origin of the time-to-first-page metric.

    def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationChunk, None]:
        """Stream the output of `request`, with `owner` as its cache salt."""
        return self.services.generate(replace(request, cache_salt=self.owner))

    @property
    def processor(self) -> ModelProcessor:
        return self.services.model.processor
