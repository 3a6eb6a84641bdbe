"""Checking a cluster's address, without importing Ray."""

import socket
from urllib.parse import urlsplit

from tune_titanic.exceptions import UserError

ADDRESS_HINT = (
    "On a node of the cluster, pass the head's HOST:6379 or 'auto'; from elsewhere, pass http://HOST:8265 with "
    "`detach=True`."
)


class UnreachableError(UserError):
    """A cluster's address accepts no connection."""


def check_reachable(address: str) -> None:
    """Raise `UserError` unless `address` accepts a TCP connection. Ray itself would retry for minutes."""
    if address.lower().startswith("ray://"):
        raise UserError(f"`address` {address} uses Ray Client, which is not supported. {ADDRESS_HINT}")
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        socket.create_connection((parts.hostname, port), timeout=5).close()
    except (OSError, ValueError, KeyError) as error:
        raise UnreachableError(
            f"Cannot connect to {address} ({error}). Pass the HOST:PORT of a running head."
        ) from error
