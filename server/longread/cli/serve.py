"""The `longread serve` command."""

import asyncio
import gc
import ipaddress
import logging
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from longread.api.request_log import add_request_id
from longread.api.server import ApiServer
from longread.cli import model_download
from longread.common.errors import LongreadError, UsageError
from longread.common.settings import ServerSettings, Settings
from longread.runtime.services import LoadedModel

logger = logging.getLogger(__name__)

_OPEN_FILE_LIMIT = 2**17


def run_command(
    cli_args: dict[str, Any], find_model: Callable[[Settings], LoadedModel] = model_download.find_model
) -> int:
    """Serve the HTTP API until SIGINT or SIGTERM, and return the exit status."""
    settings = ServerSettings.from_options(cli_args)
    _configure_server_logging()
    _raise_open_file_limit()
    with _bind_socket(settings) as listener:
        model = find_model(settings)
        try:
            listener.listen()
        except OSError as error:  # another server may have begun to listen there in the meantime
            raise _create_listen_error(settings, error) from error
        server = ApiServer(model, settings)
        logger.info("Listening on %s port %d", *listener.getsockname()[:2])
        for signal_number in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises the signal again once it has drained
            signal.signal(signal_number, lambda *_: server.request_shutdown())
        gc.freeze()  # or each full collection would stall the loop to visit every module
        asyncio.run(server.serve_requests(listener))
    return 0


def _configure_server_logging() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(add_request_id)
    logging.basicConfig(format="%(asctime)s %(levelname)s [%(request_id)s] %(message)s", handlers=[handler])
    for name in ("longread", "longread_backends", "uvicorn"):
        logging.getLogger(name).setLevel(logging.INFO)


def _raise_open_file_limit() -> None:
    """Raise the soft RLIMIT_NOFILE, usually 1,024, since each waiting request holds a socket and up to two files."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has a lower limit than it states
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _OPEN_FILE_LIMIT)), hard_limit))


def _bind_socket(settings: ServerSettings) -> socket.socket:
    """Return a socket that is bound but not listening, since the model may have to be downloaded first.

    Raises UsageError for an address beyond loopback, unless `settings` has an API key or `no_auth`.
    """
    host = settings.host.strip().strip("[]")
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, settings.port))
    except OSError as error:
        listener.close()
        raise _create_listen_error(settings, error) from error
    if not (settings.api_key or settings.no_auth or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
        listener.close()
        raise UsageError("Other machines could reach this address; give --api-key or LONGREAD_API_KEY, or --no-auth.")
    return listener


def _create_listen_error(settings: ServerSettings, error: OSError) -> LongreadError:
    return LongreadError(f"Cannot listen on {settings.host} port {settings.port}: {error.strerror}.")
