"""The entry point of the process in which `LocalSglangServer` runs SGLang."""

import os
import secrets
import shutil
import sys
import threading
from functools import partial

from longread_backends.ipc.worker_process import ParentConnection
from longread_backends.protocol.errors import ModelError
from longread_backends.sglang.generate_stream import SglangAddress
from longread_backends.sglang.launcher import SglangLaunchConfig, SglangReadyMessage
from longread_backends.sglang.port import reserve_port


def main() -> None:
    """Run SGLang with the parent's `SglangLaunchConfig`. Report any startup error, and kill its workers on exit."""
    parent = ParentConnection()
    launch_config: SglangLaunchConfig = parent.receive_message()
    parent.on_disconnect = partial(shutil.rmtree, launch_config.scratch_directory, ignore_errors=True)
    threading.Thread(target=parent.receive_message, daemon=True).start()  # It kills this process if the parent exits.
    os.environ.update(
        TMPDIR=launch_config.scratch_directory,
        LONGREAD_ATTENTION=launch_config.engine_args.attention_backend,
        LONGREAD_DTYPE=launch_config.engine_args.dtype,
    )
    try:
        with reserve_port() as port:
            _run_server(launch_config, port, parent)
    except ModelError as error:
        parent.send_message(error)
    except (Exception, SystemExit) as error:  # uvicorn exits if it cannot bind, and Python would wait for the workers.
        parent.send_message(ModelError(f"SGLang cannot start ({error!r})."))
    parent.kill_process_group()


def _run_server(launch_config: SglangLaunchConfig, port: int, parent: ParentConnection) -> None:
    """Serve on 127.0.0.1:`port` with a random API key, and send `parent` an `SglangReadyMessage` once listening."""
    engine_args = launch_config.engine_args
    api_key = secrets.token_hex()  # Other users of this machine can reach the port.
    address = SglangAddress(f"http://127.0.0.1:{port}", api_key)
    device = engine_args.device
    device_type, _, device_index = device.partition(":")
    if device_type not in ("cpu", "cuda"):
        raise ModelError(f"SGLang runs Longread's models on cpu or cuda, not on the device {device}.")
    default_args = ["--log-level=error", f"--device={device_type}", f"--base-gpu-id={device_index or 0}"]
    fixed_args = ["--attention-backend=rswa", f"--model-path={engine_args.checkpoint.directory}"]
    fixed_args += ["--host=127.0.0.1", f"--port={port}", f"--api-key={api_key}"]
    # The plugin reads `sys.argv` while SGLang is imported, so it is set first.
    sys.argv[1:] = [*default_args, *launch_config.sglang_args, *fixed_args]
    from longread_backends.model_executor.hardware import get_device_name
    from longread_backends.sglang.plugin.serving import run_sglang_server

    def report_ready(concurrency: int) -> None:
        model_name = engine_args.checkpoint.name
        parent.send_message(SglangReadyMessage(model_name, get_device_name(device), address, concurrency))

    run_sglang_server(sys.argv[1:], report_ready)


if __name__ == "__main__":
    main()
