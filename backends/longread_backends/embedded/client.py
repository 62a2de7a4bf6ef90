"""The `Backend` that runs the embedded engine in a supervised child process."""

import asyncio
import itertools
from collections.abc import AsyncGenerator

from longread_backends.embedded.messages import (
    CancelRequestMessage,
    EngineReadyMessage,
    EngineUpdateMessage,
    RequestEvent,
    SubmitRequestMessage,
)
from longread_backends.ipc.supervisor import ProcessSpec, ProcessSupervisor
from longread_backends.model_executor.engine_args import EngineArgs
from longread_backends.protocol.backend import BackendStats
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationChunk, GenerationRequest


class EmbeddedBackend:
    """Sends requests to the engine process and routes its events to each request's stream.

    If the process dies, all open streams raise BackendError and the process is restarted.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        self._request_ids = itertools.count()
        self._event_queues: dict[int, asyncio.Queue[GenerationChunk | BackendError]] = {}
        self._stats = BackendStats()
        self._device_description = engine_args.device
        environment = {"TOKENIZERS_PARALLELISM": "false"}
        process_spec = ProcessSpec("The engine", "longread_backends.embedded.process", environment, engine_args)
        self._engine_supervisor: ProcessSupervisor[EngineReadyMessage] = ProcessSupervisor(
            process_spec, self._dispatch_update, self._fail_all_requests
        )

    async def start(self) -> int:
        """Start the engine process, wait until it has loaded the model, and return its `max_running_requests`."""
        ready_message = await self._engine_supervisor.start()
        self._device_description = ready_message.device_description
        return ready_message.max_running_requests

    def describe_device(self) -> str:
        return self._device_description

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationChunk, None]:
        """Yield the output chunks of `request`. Closing the generator cancels the request and frees its KV blocks."""
        process, _ = await self._engine_supervisor.get_running_process()
        request_id = next(self._request_ids)
        event_queue = self._event_queues[request_id] = asyncio.Queue()
        try:
            process.send_message(SubmitRequestMessage(request_id, request))
            del request  # Release its images while the output streams.
            while True:
                event = await event_queue.get()
                if isinstance(event, BackendError):
                    raise event
                yield event
                if event.finish_info:
                    return
        finally:
            del self._event_queues[request_id]
            process.send_message(CancelRequestMessage(request_id))

    def is_healthy(self) -> bool:
        return self._engine_supervisor.is_alive

    def get_stats(self) -> BackendStats:
        return self._stats

    async def aclose(self) -> None:
        await self._engine_supervisor.aclose()

    def _dispatch_update(self, update: EngineUpdateMessage) -> None:
        """Store the stats of `update` and queue each of its events, except those of closed streams."""
        self._stats = update.stats
        for request_id, event in update.events:
            if request_id in self._event_queues:
                self._event_queues[request_id].put_nowait(event)

    def _fail_all_requests(self, reason: str) -> None:
        events: list[RequestEvent] = [(request_id, BackendError(reason)) for request_id in self._event_queues]
        self._dispatch_update(EngineUpdateMessage(events, BackendStats()))
