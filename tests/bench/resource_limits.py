"""Measures throughput with more clients than cores, and memory use."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from harness import SPARE_WORKER_SECONDS, Cluster
from process import Process, find_descendants
from runner import START_TIMEOUT_SECONDS, Runner, map_in_parallel, rotate

CLIENT_COUNT = 8
BURST_COUNT = 240
CALL_COUNT = 10_000_000


@contextlib.contextmanager
def _restrict_to_two_cores(index: int) -> Iterator[None]:
    """Sets the CPU affinity of this thread, which its child processes inherit, to the pair of cores at `index`."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[(2 * index + offset) % len(cores)] for offset in (0, 1)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def measure_oversubscription(runner: Runner) -> None:
    """One client makes all the launches, and then eight clients divide them. The server uses the same two cores."""
    burst_count = CLIENT_COUNT if runner.options.brief else BURST_COUNT

    def time_bursts(clients: list[Process]) -> float | None:
        start_time = time.monotonic()
        responses = map_in_parallel(
            lambda client: runner.request_value(client, f"bursts {burst_count // len(clients)}"), clients
        )
        return time.monotonic() - start_time if all(responses) else None

    with contextlib.ExitStack() as stack:
        clients_by_mode = {}
        for index, mode in enumerate(runner.modes):
            with _restrict_to_two_cores(index):
                cluster = stack.enter_context(runner.start_clusters("crowd", [mode]))[mode]
                clients_by_mode[mode] = [
                    runner.start_program(cluster, mode, "micro", f"client{client_index}")
                    for client_index in range(CLIENT_COUNT)
                ]
        all_clients = [client for clients in clients_by_mode.values() for client in clients]
        map_in_parallel(lambda client: runner.request_value(client, "bursts 1", START_TIMEOUT_SECONDS), all_clients)
        time.sleep(SPARE_WORKER_SECONDS)
        for round_index in range(runner.reduced_round_count):
            pairs = {
                mode: (time_bursts(clients_by_mode[mode][:1]), time_bursts(clients_by_mode[mode]))
                for mode in rotate(runner.modes, round_index)
            }
            runner.record(
                "crowd",
                "share",
                {
                    mode: single_seconds and shared_seconds and single_seconds / shared_seconds
                    for mode, (single_seconds, shared_seconds) in pairs.items()
                },
            )


def _get_server_resident_bytes(cluster: Cluster) -> float:
    """Returns the resident memory of the daemon and all its workers."""
    assert cluster.server
    pids = [cluster.server.pid, *find_descendants(cluster.server.pid)]
    return sum(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids) * os.sysconf("SC_PAGE_SIZE")


def measure_memory(runner: Runner) -> None:
    """Nothing here is timed, so the modes run concurrently."""
    call_count = CALL_COUNT // 100 if runner.options.brief else CALL_COUNT

    def measure_footprint(mode: str) -> float | None:
        return runner.request_value(clients[mode], "footprint", START_TIMEOUT_SECONDS)

    def measure_resident_bytes(link: str, count: int) -> tuple[float, float] | None:
        """Makes `count` calls, and returns the resident bytes of the client and of the server."""
        call_seconds = runner.request_value(clients[link], f"calls {count}", 2 * START_TIMEOUT_SECONDS)
        client_bytes = call_seconds and runner.request_value(clients[link], "resident")
        return (client_bytes, _get_server_resident_bytes(clusters[link])) if client_bytes else None

    with runner.start_clusters("memory", runner.modes) as clusters:
        clients = {mode: runner.start_program(cluster, mode, "micro") for mode, cluster in clusters.items()}
        runner.record(
            "memory",
            "footprint",
            dict(zip(runner.modes, map_in_parallel(measure_footprint, runner.modes), strict=True)),
        )
        # The baseline must include the next spare worker, and everything that is allocated on first use.
        time.sleep(2 * SPARE_WORKER_SECONDS)
        links = runner.options.links
        before = map_in_parallel(lambda link: measure_resident_bytes(link, call_count // 10), links)
        after = map_in_parallel(lambda link: measure_resident_bytes(link, call_count), links)
        for side, row in enumerate(("client-growth", "server-growth")):
            pairs = zip(links, before, after, strict=True)
            runner.record(
                "memory", row, {link: new[side] - old[side] if old and new else None for link, old, new in pairs}
            )
