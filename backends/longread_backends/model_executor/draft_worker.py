"""The entry point of a draft worker process, which `DraftWorkerPool` starts."""

import os
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

from longread_backends.model_executor.draft_messages import (
    AddProposerCommand,
    ProposeDraftCommand,
    RemoveProposerCommand,
)
from longread_backends.models import load_processor
from longread_backends.spec_decode.proposer_registry import LocalProposerRegistry

_GIL_SWITCH_INTERVAL_SECONDS = 1e-4  # The engine waits for each draft, so the sender thread must run promptly.


def main() -> None:
    """Execute the engine's commands from the socket on stdin, and send the drafts back on it."""
    connection = Connection(0)
    processor = load_processor(connection.recv())
    registry = LocalProposerRegistry(processor.tokenizer, processor.markup)
    output_queue: SimpleQueue[list[tuple[int, list[int]]]] = SimpleQueue()
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    # The engine may be sending too, and reads only when it needs a draft. So a send must never block this loop's reads.
    threading.Thread(target=_send_drafts, args=(connection, output_queue), daemon=True).start()
    while True:
        drafts = []
        for command in connection.recv():
            match command:
                case AddProposerCommand(request_id, draft_sources):
                    registry.add_request(request_id, draft_sources)
                case RemoveProposerCommand(request_id):
                    registry.remove_request(request_id)
                case ProposeDraftCommand(request_id, token_ids, draft_costs):
                    registry.advance_request(request_id, token_ids, draft_costs)
                    drafts.append((request_id, registry.pop_draft(request_id)))
        if drafts:
            output_queue.put(drafts)


def _send_drafts(connection: Connection, output_queue: SimpleQueue[list[tuple[int, list[int]]]]) -> None:
    with suppress(OSError):
        while True:
            connection.send(output_queue.get())


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        main()
    os._exit(0)
