"""The messages between the engine process and its client.

The client first sends `EngineArgs`, and the engine responds with `EngineReadyMessage` or a `ModelError`. After that the
client sends `SubmitRequestMessage` and `CancelRequestMessage`, and the engine sends one `EngineUpdateMessage` per step.
"""

from typing import NamedTuple

from longread_backends.protocol.backend import BackendStats
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationChunk, GenerationRequest

type RequestEvent = tuple[int, GenerationChunk | BackendError]  # A request id, and its next chunk or its failure.


class EngineReadyMessage(NamedTuple):
    """Reports that the model is loaded. Its string form is the startup log line."""

    model_name: str
    device_description: str
    max_running_requests: int
    kv_slot_count: int

    def __str__(self) -> str:
        return f"{self.model_name} runs on {self.device_description} and {self.kv_slot_count} KV slots"


class SubmitRequestMessage(NamedTuple):
    """Adds a request to the engine, under an id that the client chooses."""

    request_id: int
    request: GenerationRequest


class CancelRequestMessage(NamedTuple):
    """Removes a request from the engine. It has no effect on one that has already finished."""

    request_id: int


class EngineUpdateMessage(NamedTuple):
    """The events since the previous update, and the scheduler's current stats."""

    events: list[RequestEvent]
    stats: BackendStats
