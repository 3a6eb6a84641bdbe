"""Detecting Ray's failure by probing its ports. Ray's own calls would block for a minute or indefinitely."""

import socket
import threading
from pathlib import Path
from urllib.parse import urlsplit

import ray

from tune_titanic.utils.files import is_disk_full

_POLL_INTERVAL_SECONDS = 0.25
_RESPONSE_TIMEOUT_SECONDS = 2.0
_MAX_FAILED_PROBES = 4
"""Consecutive failures. A dead process refuses at once; with an unreachable or hung machine, each probe times out."""
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


class HealthMonitor:
    """Monitors the control server, the raylet of this process's node, and the disk of Ray's temporary directory."""

    def __init__(self, temporary_directory: Path | None) -> None:
        context = ray.get_runtime_context()
        head = urlsplit(f"//{context.gcs_address}")
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        self._servers = {
            f"the head at {context.gcs_address} (gcs_server)": (head.hostname, head.port),
            "the raylet on this machine": (node["NodeManagerAddress"], node["NodeManagerPort"]),
        }
        self._temporary_directory = temporary_directory
        self.failure: str | None = None
        """The error message, once Ray is unusable."""

    def __enter__(self) -> "HealthMonitor":
        self._stop_event = threading.Event()
        threading.Thread(target=self._poll_until_stopped, args=[self._stop_event], name="health", daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_event.set()

    def _poll_until_stopped(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(_POLL_INTERVAL_SECONDS) and self.detect_failure() is None:
            pass

    def detect_failure(self) -> str | None:
        if self.failure is None and self._temporary_directory and is_disk_full(self._temporary_directory):
            self.failure = format_disk_full_message(self._temporary_directory)
        for name, address in self._servers.items():
            if self.failure is None and not any(_is_responsive(address) for _ in range(_MAX_FAILED_PROBES)):
                self.failure = f"Ray died: {name} no longer responds."
        return self.failure


def format_disk_full_message(temporary_directory: Path) -> str:
    return (
        f"No space left on device for Ray's temporary directory {temporary_directory}. "
        "Free some space, or set TMPDIR to another disk."
    )


def _is_responsive(address: tuple[str | None, int | None]) -> bool:
    try:
        with socket.create_connection((address[0], address[1] or 0), _RESPONSE_TIMEOUT_SECONDS) as connection:
            connection.sendall(_HTTP2_PREFACE)
            return bool(connection.recv(1024))
    except OSError:
        return False
