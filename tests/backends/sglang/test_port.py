"""Port reservation on Linux."""

import socket
import sys

import pytest

from longread_backends.sglang.port import reserve_port

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="SGLang runs on Linux, and these are its socket semantics"
)


def bind_ephemeral_port(reuse_address):
    with socket.socket() as other_socket:
        other_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, reuse_address)
        other_socket.bind(("127.0.0.1", 0))
        return other_socket.getsockname()[1]


@pytest.mark.parametrize("reuse_address", [False, True])
def test_reserved_port_is_never_assigned_as_ephemeral_port(reuse_address):
    """Linux chooses among about 14,000 ports, so a released port would be assigned several times."""
    with reserve_port() as port:
        assert port not in {bind_ephemeral_port(reuse_address) for _ in range(100_000)}


def test_reserved_port_refuses_connections_until_server_listens():
    with reserve_port() as port:
        address = "127.0.0.1", port
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(address)
        with socket.create_server(address), socket.create_connection(address) as client:
            assert client.getpeername() == address
