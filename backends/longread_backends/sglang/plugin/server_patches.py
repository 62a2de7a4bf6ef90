"""Hooks for SGLang code that would otherwise hang, expose data or leave files behind under the rswa backend."""

import os
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil
from sglang.srt.managers.io_struct import sock_recv

_DP_CONTROLLER_POLL_TIMEOUT_MS = 500
_LISTEN_POLL_INTERVAL_SECONDS = 0.05


def create_dist_init_method(**_: object) -> str:
    """Return a `torch.distributed` rendezvous URL for an in-memory file.

    A worker is a single process, so it needs no TCP store, which would listen on every interface.
    """
    return f"file:///proc/self/fd/{os.memfd_create('rendezvous')}"


def get_load_snapshot_path(instance_id: str) -> str:
    """Return a path in TMPDIR, which the launcher removes. SGLang's own is in /dev/shm, and is never removed."""
    return f"{tempfile.gettempdir()}/sglang-load-{instance_id}"


def run_dp_controller_loop(controller: Any) -> None:
    """Dispatch requests to the data-parallel workers, and raise RuntimeError once one of them has died.

    SGLang's own loop busy-waits on a core, and keeps sending requests to a dead worker.
    """
    while not any(process.exitcode for process in controller.scheduler_procs):
        controller.soft_watchdog.feed()
        if controller.recv_from_tokenizer.poll(timeout=_DP_CONTROLLER_POLL_TIMEOUT_MS):
            controller._request_dispatcher(sock_recv(controller.recv_from_tokenizer))
    raise RuntimeError("A data-parallel worker has died.")


def reject_weight_update(*_: object, **__: object) -> tuple[bool, str]:
    """Return a failed (success, message) result in place of `update_weights_from_disk`."""
    return False, "The rswa backend cannot change its weights; start it again."


def redact_request_payloads(original: Callable[..., Any], request_logger: Any) -> Any:
    """Add `extra_key` to the request fields that `--log-requests` omits, at the levels that omit text and images."""
    max_length, omitted_request_fields, omitted_response_fields = original(request_logger)
    return max_length, omitted_request_fields and {*omitted_request_fields, "extra_key"}, omitted_response_fields


def redact_api_keys(original: Callable[..., Any], server_args: Any) -> Any:
    """Return the server arguments that `original` would log, with each API key replaced by "..."."""
    return {
        name: "..." if value and name.endswith("api_key") else value for name, value in original(server_args).items()
    }


def defer_warmup_until_listening(original: Callable[..., None], server_args: Any, **kwargs: object) -> None:
    """Run SGLang's `_wait_and_warmup` (`original`) only once this process listens on `server_args.port`.

    With warm-up skipped, it would send the API key to whichever process owns that port, and report readiness. A server
    that failed to bind waits for this call to return, so the polling runs in a thread.
    """

    def wait_and_warm_up() -> None:
        while not _is_listening(server_args.port):
            time.sleep(_LISTEN_POLL_INTERVAL_SECONDS)
        original(server_args, **kwargs)

    threading.Thread(target=wait_and_warm_up, daemon=True).start()


def _is_listening(port: int) -> bool:
    """Return whether this process has a TCP socket that listens on `port`."""
    own_sockets = psutil.Process().net_connections("tcp")
    return any(socket.status == psutil.CONN_LISTEN and socket.laddr[1:] == (port,) for socket in own_sockets)
