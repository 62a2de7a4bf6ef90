"""A child process and its parent, exchanging length-prefixed pickles over the child's stdin and stdout.

`multiprocessing` would run the caller's main script again, which breaks scripts that have no `__main__` guard.
"""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import struct
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

_LENGTH_HEADER = struct.Struct("<Q")
_READ_BUFFER_BYTES = 2**23  # Large enough that flow control does not pause the transfer of a page's pixels.


def _encode_frame(message: object) -> tuple[bytes, bytes]:
    """Return the length header and the pickle of `message`."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH_HEADER.pack(len(data)), data


class WorkerProcess:
    """The parent's handle to a child process."""

    def __init__(self, process: asyncio.subprocess.Process, writer: asyncio.StreamWriter) -> None:
        assert process.stdout
        self._process = process
        self._writer = writer
        self._reader = process.stdout

    @classmethod
    async def start(cls, module_name: str, default_environment: Mapping[str, str]) -> Self:
        """Run `module_name` in a new interpreter, with `default_environment` for variables that are not already set."""
        parent_socket, child_socket = socket.socketpair()
        with child_socket, contextlib.ExitStack() as cleanup_on_error:
            cleanup_on_error.enter_context(parent_socket)
            _, writer = await asyncio.open_connection(sock=parent_socket)
            cleanup_on_error.callback(writer.close)
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-Pm", module_name),  # -P keeps files in the working directory from being imported.
                stdin=child_socket.fileno(),
                stdout=asyncio.subprocess.PIPE,
                limit=_READ_BUFFER_BYTES,
                env={**default_environment, **os.environ},
                start_new_session=True,  # Ctrl-C does not reach the child, and it leads its own process group.
            )
            cleanup_on_error.pop_all()
        return cls(process, writer)

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def send_message(self, message: object) -> None:
        """Queue `message` for the child without blocking. It is dropped if the connection is closed."""
        if not self._writer.is_closing():
            self._writer.writelines(_encode_frame(message))

    async def receive_message(self) -> Any:
        """Return the child's next message. Raises EOFError if the child has exited."""
        (length,) = _LENGTH_HEADER.unpack(await self._reader.readexactly(_LENGTH_HEADER.size))
        return pickle.loads(await self._reader.readexactly(length))

    async def kill_process_group(self) -> None:
        """Send SIGKILL to the child and the other processes of its group, and wait for the child to exit."""
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a zombie.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._writer.transport.abort()
        await self._reader.read()  # `wait` returns only once the pipe is drained.
        await self._process.wait()


class ParentConnection:
    """The child's end of a `WorkerProcess`. A send or receive that finds the parent gone kills the process group."""

    def __init__(self) -> None:
        self._input_socket = socket.socket(fileno=os.dup(0))
        self._output_pipe = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # Redirect stdout to stderr, so that what libraries print does not corrupt the messages.
        self.on_disconnect: Callable[[], None] = lambda: None  # Cleanup that a killed parent could not do.

    def send_message(self, message: object) -> None:
        try:
            self._output_pipe.writelines(_encode_frame(message))
            self._output_pipe.flush()
        except BrokenPipeError:
            self._handle_disconnect()

    def receive_message(self) -> Any:
        (length,) = _LENGTH_HEADER.unpack(self._read_exactly(_LENGTH_HEADER.size))
        return pickle.loads(self._read_exactly(length))

    def kill_process_group(self) -> None:
        """Send SIGKILL to this process and the other processes of its group. Does not return."""
        os.killpg(os.getpid(), signal.SIGKILL)

    def _handle_disconnect(self) -> None:
        self.on_disconnect()
        self.kill_process_group()

    def _read_exactly(self, byte_count: int) -> memoryview:
        """Read `byte_count` bytes, normally in one system call. A pipe would reacquire the GIL after every 64 KB."""
        data = unfilled = memoryview(bytearray(byte_count))
        while unfilled:
            if not (received_count := self._input_socket.recv_into(unfilled, 0, socket.MSG_WAITALL)):
                self._handle_disconnect()
            unfilled = unfilled[received_count:]
        return data
