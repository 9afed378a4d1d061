"""Wraps commands in private mount namespaces, which change their view of devices without affecting the machine."""

import contextlib
import itertools
import os
import socket
import threading
import time
from collections import deque
from pathlib import Path

from process import Command

HIDE_DEVICES = """
for file in /dev/nvidia* /dev/nvidia-caps/*; do
    if [ -c "$file" ]; then mount --bind /dev/null "$file" || exit 125; fi
done
exec "$@"
"""
BIND_RUN_DIRECTORY = """
mount -t tmpfs tmpfs /run && mkdir /run/outboard && mount --bind "$1" /run/outboard || exit 125
shift
exec "$@"
"""
IVSHMEM_DEVICE_BYTES = 16 << 20
# The server opens a device by path while its client connects, and never afterwards.
IVSHMEM_UNLINK_SECONDS = 20


def _run_unshared(script: str, *arguments: str | Path) -> Command:
    user_options = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--mount", *user_options, "sh", "-c", script, "sh", *arguments]


def hide_gpu_devices(command: Command) -> Command:
    """Returns a command that runs `command` without access to NVIDIA's device files."""
    return _run_unshared(HIDE_DEVICES, *command)


class MockIvshmem:
    """A mock of `outboard ivshmem-helper`, which gives each client a new regular file in place of a device.

    The real helper cannot serve regular files: it locks the guest's device file, and the server locks the host's.
    """

    def __init__(self, run_directory: Path) -> None:
        self._run_directory, self._device_directory = run_directory, run_directory / "ivshmem/guest"
        self._device_directory.mkdir(parents=True)
        self._listener = socket.create_server(str(run_directory / "ivshmem.sock"), family=socket.AF_UNIX)
        threading.Thread(target=self._serve_devices, daemon=True).start()

    def _serve_devices(self) -> None:
        created = deque[tuple[float, Path]]()
        for index in itertools.count():
            path = self._device_directory / str(index)
            with self._listener.accept()[0] as client, path.open("w+b") as device, contextlib.suppress(BrokenPipeError):
                device.truncate(IVSHMEM_DEVICE_BYTES)
                socket.send_fds(client, [b"\0"], [device.fileno()])
            created.append((time.monotonic(), path))
            while created[0][0] < time.monotonic() - IVSHMEM_UNLINK_SECONDS:
                created.popleft()[1].unlink()

    def wrap(self, command: Command) -> Command:
        """Returns a command that runs a client or server with the mock's socket and devices in /run/outboard."""
        return _run_unshared(BIND_RUN_DIRECTORY, self._run_directory, *command)
