"""Start an engine's process, and restart it whenever it exits."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from longread_backends.ipc.worker_process import WorkerProcess
from longread_backends.protocol.errors import BackendError, ModelError

logger = logging.getLogger(__name__)

_RESTART_RETRY_DELAY_SECONDS = 5


@dataclass(frozen=True)
class ProcessSpec:
    """A module to run as a child. It receives `startup_message`, and responds with a ModelError or a ready message."""

    display_name: str  # The subject of error messages and log lines, such as "The engine".
    module_name: str
    default_environment: Mapping[str, str]
    startup_message: object


class ProcessSupervisor[ReadyMessage]:
    """Keeps one child process running.

    `on_message` receives each message after the ready message. `on_stop` receives the reason whenever the process has
    died or is shut down.
    """

    def __init__(
        self,
        process_spec: ProcessSpec,
        on_message: Callable[[Any], None] = lambda _: None,
        on_stop: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._process_spec = process_spec
        self._on_message = on_message
        self._on_stop = on_stop
        self._running_process: tuple[WorkerProcess, ReadyMessage] | None = None
        self._startup_lock = asyncio.Lock()  # Held from a launch until the process is ready or has failed.
        self._monitor_task: asyncio.Task[None] | None = None

    @property
    def is_alive(self) -> bool:
        return self._running_process is not None

    async def start(self) -> ReadyMessage:
        """Launch the process and return its ready message. If this first launch fails, raise without retrying."""
        async with self._startup_lock:
            ready_message = await self._launch_process()
        self._monitor_task = asyncio.create_task(self._monitor_process())
        return ready_message

    async def get_running_process(self) -> tuple[WorkerProcess, ReadyMessage]:
        """Return the process and its ready message, after any launch in progress. Raises BackendError if it is down."""
        async with self._startup_lock:
            if self._running_process is None:
                raise BackendError(f"{self._process_spec.display_name} is not running.")
            return self._running_process

    async def aclose(self) -> None:
        if self._monitor_task:
            self._monitor_task.cancel()
            await asyncio.wait([self._monitor_task])
        await self._stop_process("was shut down")

    async def _launch_process(self) -> ReadyMessage:
        """Start the process and wait for its ready message. Raises ModelError if it sends one or exits first."""
        spec = self._process_spec
        process = await WorkerProcess.start(spec.module_name, spec.default_environment)
        try:
            process.send_message(spec.startup_message)
            ready_message: ReadyMessage = await process.receive_message()
            if isinstance(ready_message, ModelError):
                raise ready_message
        except BaseException as error:
            await process.kill_process_group()
            if isinstance(error, EOFError):
                raise ModelError(
                    f"{spec.display_name} died while loading the model; if no cause is given above, memory ran out."
                ) from error
            raise
        logger.info("%s", ready_message)
        self._running_process = process, ready_message
        return ready_message

    async def _monitor_process(self) -> None:
        """Pass the process's messages to `on_message`, and relaunch it whenever it exits. Runs until cancelled."""
        while True:
            with suppress(EOFError):
                while self._running_process:
                    self._on_message(await self._running_process[0].receive_message())
            logger.error("%s is down; starting it again", self._process_spec.display_name)
            try:
                async with self._startup_lock:
                    await self._stop_process("died, perhaps for lack of memory")
                    await self._launch_process()
            except (ModelError, OSError) as error:
                logger.error("%s", error)
                await asyncio.sleep(_RESTART_RETRY_DELAY_SECONDS)

    async def _stop_process(self, reason: str) -> None:
        """Call `on_stop` with the display name followed by `reason`, and kill the process group if there is one."""
        running_process, self._running_process = self._running_process, None
        self._on_stop(f"{self._process_spec.display_name} {reason}.")
        if running_process:
            await running_process[0].kill_process_group()
