"""Port reservation for a server that is given its port number long before it binds it."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserve_port() -> Iterator[int]:
    """Yield a TCP port that stays bound, so Linux never assigns it to a bind to port 0, such as Gloo's within SGLang.

    The reserving socket does not listen, so a server that names the port and sets SO_REUSEADDR can still bind it.
    """
    with socket.socket() as reserving_socket:
        reserving_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Bind the wildcard address, since BSD lets two sockets share a port only if their addresses differ.
        reserving_socket.bind(("", 0))
        yield reserving_socket.getsockname()[1]
