"""Checks the CPU use of an idle client, and killing the client or the worker. These need exclusive use of the GPU."""

import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable

from harness import PROGRAMS, SPARE_WORKER_SECONDS, Cluster
from process import Failure, Process, find_descendants, get_cpu_seconds

ALLOCATED_MIB = 4096
IDLE_SECONDS = 2
IDLE_LIMIT = 0.01
FREE_LIMIT_SECONDS = 2
ERROR_LIMIT_SECONDS = 5


class Nvml:
    """NVIDIA's own library, loaded once: nvidia-smi is too slow to poll."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("libnvidia-ml.so.1")
        self._device = ctypes.c_void_p()
        self._call("nvmlInit_v2")
        self._call("nvmlDeviceGetHandleByIndex_v2", 0, ctypes.byref(self._device))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise Failure(f"{name} returned error {status}")

    def query_used_mib(self) -> int:
        memory_info = (ctypes.c_ulonglong * 3)()
        self._call("nvmlDeviceGetMemoryInfo", self._device, memory_info)
        return int(memory_info[2]) >> 20


def _require(is_passed: bool, details: str) -> str:
    if not is_passed:
        raise Failure(details)
    return details


class Lifecycle:
    """The checks on one link. They share one client until it exits."""

    def __init__(self, cluster: Cluster, link: str) -> None:
        assert cluster.server
        self._cluster, self._link, self._server = cluster, link, cluster.server.pid
        self._client: Process | None = None
        self._started_count = 0
        self._spare_ready_time = 0.0

    def _get_client(self, *, wait_for_spare: bool) -> Process:
        """Returns a running client with memory allocated. `wait_for_spare` waits for the server's next spare worker."""
        if not self._client or not self._client.is_running():
            self._started_count += 1
            command = [str(PROGRAMS / "hold"), str(ALLOCATED_MIB)]
            client = self._client = self._cluster.start(f"hold{self._started_count}", self._link, command)
            client.send_line("")
            if (lines := [client.read_line(15), client.read_line(5)]) != ["ready", "cudaSuccess"]:
                client.kill()
                raise client.create_failure(f"the client printed {lines}, expected ready and cudaSuccess")
            self._spare_ready_time = time.monotonic() + SPARE_WORKER_SECONDS
        if wait_for_spare:
            time.sleep(max(0, self._spare_ready_time - time.monotonic()))
        return self._client

    def close(self) -> None:
        if self._client:
            self._client.kill()

    def check_idle_cpu(self) -> str:
        """The server's usage includes the daemon and its spare worker."""
        client = self._get_client(wait_for_spare=True)
        sides = [[root, *find_descendants(root)] for root in (client.pid, self._server)]
        before = [sum(map(get_cpu_seconds, side)) for side in sides]
        time.sleep(IDLE_SECONDS)
        client_usage, server_usage = (
            (sum(map(get_cpu_seconds, side)) - previous) / IDLE_SECONDS
            for side, previous in zip(sides, before, strict=True)
        )
        return _require(
            client_usage + server_usage < IDLE_LIMIT, f"client {client_usage:.2%} + server {server_usage:.2%} of a core"
        )

    def check_client_kill(self) -> str:
        nvml = Nvml()
        client = self._get_client(wait_for_spare=True)
        used_before, start = nvml.query_used_mib(), time.monotonic()
        client.kill()
        while (
            freed := used_before - nvml.query_used_mib()
        ) < ALLOCATED_MIB and time.monotonic() < start + 2 * FREE_LIMIT_SECONDS:
            time.sleep(0.005)
        elapsed = time.monotonic() - start
        return _require(
            freed >= ALLOCATED_MIB and elapsed < FREE_LIMIT_SECONDS, f"{freed} MiB freed in {elapsed:.2f} s"
        )

    def check_worker_kill(self) -> str:
        """Also kills the spare worker, which cannot be distinguished from the client's worker from outside."""
        with self._get_client(wait_for_spare=False) as client:
            workers, start = find_descendants(self._server), time.monotonic()
            for worker in workers:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(worker, signal.SIGKILL)
            response = "cudaSuccess"
            while response == "cudaSuccess" and time.monotonic() < start + ERROR_LIMIT_SECONDS:
                client.send_line("")
                response = client.read_line(ERROR_LIMIT_SECONDS + 1)
            elapsed = time.monotonic() - start
            client.finish(ERROR_LIMIT_SECONDS)
        return _require(
            response.startswith("cudaError") and elapsed < ERROR_LIMIT_SECONDS, f"{response} in {elapsed:.2f} s"
        )


CHECKS: dict[str, Callable[[Lifecycle], str]] = {
    "idle": Lifecycle.check_idle_cpu,
    "kill-client": Lifecycle.check_client_kill,
    "kill-worker": Lifecycle.check_worker_kill,
}
