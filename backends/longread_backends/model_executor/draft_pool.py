"""Draft proposers in worker processes. One core cannot propose drafts for the hundreds of requests that a GPU runs."""

import logging
import socket
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection

from longread_backends.model_executor.draft_messages import (
    AddProposerCommand,
    DraftWorkerCommand,
    ProposeDraftCommand,
    RemoveProposerCommand,
)
from longread_backends.models.checkpoint import Checkpoint
from longread_backends.spec_decode.proposer_registry import DraftSources

# Enough to amortize the cost of a message, and few enough that a worker starts while the engine commits the rest.
_COMMANDS_PER_MESSAGE = 4
_RESPONSE_TIMEOUT_SECONDS = 30  # Includes the worker's startup.


class _DraftWorkerHandle:
    """One worker process, its connection, and the requests assigned to it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            command = [sys.executable, "-Pm", "longread_backends.model_executor.draft_worker"]
            self.process = subprocess.Popen(command, stdin=child_socket.fileno())  # It exits when its stdin closes.
        self.connection = Connection(parent_socket.detach())
        self.connection.send(checkpoint)
        self.pending_commands: list[DraftWorkerCommand] = []
        self.request_ids: set[int] = set()


class DraftWorkerPool:
    """A `ProposerRegistry` that assigns each request to one worker, which runs concurrently with the engine.

    A worker that dies or times out is not replaced, and its requests continue without drafts.
    """

    def __init__(self, checkpoint: Checkpoint, worker_count: int) -> None:
        self._workers = [_DraftWorkerHandle(checkpoint) for _ in range(worker_count)]
        self._worker_by_request: dict[int, _DraftWorkerHandle] = {}
        self._received_drafts: dict[int, list[int]] = {}

    def add_request(self, request_id: int, draft_sources: DraftSources) -> None:
        """Create the request's proposer on the worker that has the fewest requests, if any worker is left."""
        if self._workers:
            worker = min(self._workers, key=lambda worker: len(worker.request_ids))
            self._worker_by_request[request_id] = worker
            worker.request_ids.add(request_id)
            worker.pending_commands.append(AddProposerCommand(request_id, draft_sources))
            self._flush_commands(worker)

    def remove_request(self, request_id: int) -> None:
        self._received_drafts.pop(request_id, None)
        if worker := self._worker_by_request.pop(request_id, None):
            worker.request_ids.remove(request_id)
            worker.pending_commands.append(RemoveProposerCommand(request_id))
            self._flush_commands(worker)

    def advance_request(self, request_id: int, token_ids: Sequence[int], draft_costs: Sequence[float]) -> None:
        """Queue a request for the draft that follows `token_ids`, without waiting for it."""
        if worker := self._worker_by_request.get(request_id):
            worker.pending_commands.append(ProposeDraftCommand(request_id, token_ids, draft_costs))
            if len(worker.pending_commands) >= _COMMANDS_PER_MESSAGE:
                self._flush_commands(worker)

    def pop_draft(self, request_id: int) -> list[int]:
        """Block until the draft of the last `advance_request` arrives, and return it. Return [] without a worker."""
        while request_id not in self._received_drafts and request_id in self._worker_by_request:
            if unflushed_workers := [worker for worker in self._workers if worker.pending_commands]:
                for worker in unflushed_workers:
                    self._flush_commands(worker)
            else:
                self._receive_drafts(self._worker_by_request[request_id])
        return self._received_drafts.pop(request_id, [])

    def _flush_commands(self, worker: _DraftWorkerHandle) -> None:
        commands, worker.pending_commands = worker.pending_commands, []
        try:
            worker.connection.send(commands)
        except OSError:
            self._remove_failed_worker(worker)

    def _receive_drafts(self, worker: _DraftWorkerHandle) -> None:
        """Wait for one response from `worker`, and store its drafts, except those of removed requests."""
        try:
            if not worker.connection.poll(_RESPONSE_TIMEOUT_SECONDS):
                raise TimeoutError
            self._received_drafts |= {
                request_id: draft for request_id, draft in worker.connection.recv() if request_id in worker.request_ids
            }
        except (EOFError, OSError):
            self._remove_failed_worker(worker)

    def _remove_failed_worker(self, worker: _DraftWorkerHandle) -> None:
        logging.getLogger(__name__).error(
            "Draft worker %d died or did not respond within %s seconds; its %d requests continue without drafts",
            worker.process.pid,
            _RESPONSE_TIMEOUT_SECONDS,
            len(worker.request_ids),
        )
        self._workers.remove(worker)
        for request_id in worker.request_ids:
            del self._worker_by_request[request_id]
        worker.connection.close()
        worker.process.kill()
        worker.process.wait()
