"""Run SGLang's HTTP server in this process."""

from argparse import ArgumentParser
from collections.abc import Callable, Sequence
from typing import NoReturn, override

from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

from longread_backends.protocol.errors import ModelError


class _SglangArgumentParser(ArgumentParser):
    """Raises ModelError for invalid arguments, instead of printing the usage and exiting."""

    @override
    def error(self, message: str) -> NoReturn:
        raise ModelError(f"SGLang refused its options: {message}.")


def run_sglang_server(sglang_args: Sequence[str], on_ready: Callable[[int], None]) -> None:
    """Serve until shutdown. Once ready, call `on_ready` with the total `max_running_requests` of all workers."""
    load_plugins()
    parser = _SglangArgumentParser(add_help=False)
    ServerArgs.add_cli_args(parser)
    parsed_args = parser.parse_args(sglang_args)
    if parsed_args.config:  # The launcher's default arguments would override those in the file.
        raise ModelError("Give SGLang's options in --sglang-args themselves, and not in a --config file.")
    launch_server(
        ServerArgs.from_cli_args(parsed_args),
        launch_callback=lambda: on_ready(parsed_args.max_running_requests * parsed_args.dp_size),
    )
