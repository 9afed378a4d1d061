"""Checks on a real GPU that tenants share it: memory limits, fault isolation, weights, and their overhead.

It needs exclusive use of the GPU, with 70 GiB of memory.
"""

import functools
import math
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import harness
from batches import build_module_command, run_check
from harness import NATIVE, PROGRAMS, Cluster
from process import Command, Failure, Process
from report import Report

TENANT_COUNT = 8
SHARE_MIB = 6144
SMALL_SHARE_MIB = 2048
HOST_METHODS = ["managed", "pinned", "registered"]
# "heap" is last, because the heap still counts after its limit is restored.
DEVICE_METHODS = [
    "plain",
    "pitched",
    "async",
    "stack",
    "pool",
    "physical",
    "imported",
    "array",
    "module",
    "library",
    "local",
    "graph",
    "heap",
]
SUCCESS, OUT_OF_MEMORY = "cudaSuccess", "cudaErrorMemoryAllocation"
OVERHEAD_ROUND_COUNT = 100
START_TIMEOUT_SECONDS = 90
RESPONSE_TIMEOUT_SECONDS = 30

# Runs a check, and reports it under a name.
AddCheck = Callable[[str, Callable[[], str]], None]


def require(is_passed: bool, details: str) -> str:
    if not is_passed:
        raise Failure(details)
    return details


def send_request(program: Process, request: str) -> str:
    return program.request(request, RESPONSE_TIMEOUT_SECONDS)


def request_concurrently(
    requests: Sequence[tuple[Process, str]], timeout: float = RESPONSE_TIMEOUT_SECONDS
) -> list[str]:
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda pair: pair[0].request(pair[1], timeout), requests))


class Tenants:
    def __init__(self, cluster: Cluster, link: str) -> None:
        self._cluster, self._link, self._started_count = cluster, link, 0
        self._names: list[str] = []

    def _run_outboard(self, *arguments: str) -> None:
        self._cluster.spawn("outboard", [self._cluster.outboard, *arguments, "--config", self._cluster.config]).finish(
            RESPONSE_TIMEOUT_SECONDS
        )

    def create_lease(self, tenant: str, mebibytes: int, weight: int = 1) -> list[str]:
        """Creates a tenant with a share, and returns the options of `outboard run` that select it."""
        tenant = f"{tenant}-{self._link}"
        self._names.append(tenant)
        identity = str(self._cluster.work_directory / f"{tenant}.pem")
        self._run_outboard("key", "tenant", tenant, "--out", identity)
        size = ["--gpu-memory", f"{mebibytes}MiB", "--weight", str(weight)]
        self._run_outboard("gpu", "lease", "job", "--tenant", tenant, *size)
        return ["--identity", identity, "--lease", "job"]

    def release_all(self) -> None:
        while self._names:
            self._run_outboard("gpu", "release", "job", "--tenant", self._names.pop())

    def start(self, options: Sequence[str], command: Command) -> Process:
        self._started_count += 1
        return self._cluster.start(f"tenant{self._started_count}", self._link, command, options=options)


def check_allocation_method(first: Process, second: Process, method: str) -> str:
    """The two programs use one share, which is large enough for only one of their allocations."""
    allocate = f"take {method} {1200 if method in HOST_METHODS else 800}"
    steps = [(first, allocate), (second, allocate), (second, "give-back"), (first, "give-back")]
    responses = [send_request(*step) for step in steps]
    # Only the program that has reserved a graph's memory can free it.
    responses += [
        send_request(first, "take plain 800"),
        send_request(first, "give-back"),
        send_request(second, "memory"),
    ]
    return require(responses[:-1] == [SUCCESS, OUT_OF_MEMORY, SUCCESS, SUCCESS, SUCCESS, SUCCESS], " ".join(responses))


def check_memory_limits(tenants: Tenants, add_check: AddCheck) -> None:
    own_lease, other_lease = (
        tenants.create_lease("first", SMALL_SHARE_MIB),
        tenants.create_lease("second", SMALL_SHARE_MIB),
    )
    first, second, other = (
        tenants.start(options, [PROGRAMS / "tenant"]) for options in (own_lease, own_lease, other_lease)
    )

    def check_reported_memory() -> str:
        request_concurrently([(program, "wait") for program in (first, second, other)])
        reported = [send_request(first, "memory").split(), send_request(first, "view").split()]
        return require(
            reported[0][0] == str(SMALL_SHARE_MIB) and reported[1] == [*reported[0], "2"],
            f"CUDA and NVML report {reported}",
        )

    def check_contexts() -> str:
        responses = [send_request(first, request) for request in ("take context", "take context", "give-back")]
        return require(responses == [SUCCESS, OUT_OF_MEMORY, SUCCESS], " ".join(responses))

    def check_ipc_handles() -> str:
        handle = send_request(first, "share")
        responses = [send_request(program, f"open {handle}") for program in (second, other)]
        return require(
            responses[0] == SUCCESS and responses[1] != SUCCESS,
            f"same tenant {responses[0]}, other tenant {responses[1]}",
        )

    add_check("reported-memory", check_reported_memory)
    add_check("limit.context", check_contexts)
    for method in HOST_METHODS + DEVICE_METHODS:
        add_check(f"limit.{method}", functools.partial(check_allocation_method, first, second, method))
    add_check("ipc-handles", check_ipc_handles)
    for program in (first, second, other):
        program.kill()


def check_isolation(programs: list[Process], native: Process, add_check: AddCheck) -> None:
    """Of the last three programs, one exceeds its memory limit, one faults, and one is killed."""
    *healthy, over_limit, faulty, killed = programs
    expected = ""

    def check_concurrent_training() -> str:
        nonlocal expected
        expected, *responses = request_concurrently(
            [(program, "train") for program in (native, *programs)], START_TIMEOUT_SECONDS
        )
        sizes = {send_request(program, "size") for program in programs}
        return require(set(responses) == {expected} and sizes == {str(SHARE_MIB)}, f"{set(responses)} with {sizes} MiB")

    def check_failures() -> str:
        killed.send_line("long-kernels")
        with ThreadPoolExecutor(1) as pool:
            training = pool.submit(
                lambda: [request_concurrently([(program, "train") for program in healthy]) for _ in range(2)]
            )
            allocated_mib = int(send_request(over_limit, "exhaust-memory"))
            fault = run_check(lambda: send_request(faulty, "fault"))
            killed.kill()
            responses = {response for responses in training.result() for response in responses}
        responses |= set(request_concurrently([(program, "train") for program in (*healthy, over_limit)]))
        faulty.kill()
        is_passed = (
            responses == {expected}
            and SHARE_MIB - 2048 < allocated_mib < SHARE_MIB
            and "device-side assert" in str(fault)
        )
        return require(
            is_passed, f"out of memory after {allocated_mib} MiB; the fault: {str(fault)[:70]}; the others: {responses}"
        )

    add_check(f"{TENANT_COUNT}-tenants", check_concurrent_training)
    add_check("out-of-memory-fault-kill", check_failures)


def check_weights(high_weight: Process, low_weight: Process, add_check: AddCheck) -> None:
    def check_ratio(request: str) -> str:
        high_rate, low_rate = map(float, request_concurrently([(high_weight, request), (low_weight, request)]))
        return require(
            abs(high_rate / low_rate / 3 - 1) < 0.15,
            f"{high_rate / low_rate:.2f} to 1 ({high_rate:.1f} and {low_rate:.1f} rounds/s)",
        )

    def check_minimum_rate() -> str:
        """These take about as long to launch as to run, so the low-weight tenant may get more than its share."""
        alone = float(send_request(high_weight, "small-matmuls"))
        high_rate, low_rate = map(
            float, request_concurrently([(high_weight, "small-matmuls"), (low_weight, "small-matmuls")])
        )
        return require(
            high_rate > 0.85 * 0.75 * alone, f"{high_rate:.1f} and {low_rate:.1f} rounds/s, {alone:.1f} alone"
        )

    def check_idle_neighbour() -> str:
        alone = float(send_request(low_weight, "matmuls-short"))
        shared_rate = float(request_concurrently([(low_weight, "matmuls-short"), (high_weight, "mostly-idle")])[0])
        return require(shared_rate > 0.9 * alone, f"{shared_rate / alone:.1%} of its {alone:.1f} rounds/s")

    add_check("weights.long-kernels", lambda: check_ratio("long-kernels"))
    add_check("weights.short-kernels", lambda: check_ratio("short-kernels"))
    add_check("weights.small-matmuls", check_minimum_rate)
    add_check("weights.training", lambda: check_ratio("training"))
    add_check("weights.mostly-idle", check_idle_neighbour)


def check_cases_under_contention(tenants: Tenants, competitor: Process) -> str:
    """Sampling and throttling must neither invalidate a capture nor deadlock a stream that waits for a later launch."""
    all_cases = subprocess.check_output([PROGRAMS / "cases", "--list"], text=True).split()
    cases, options = (
        [case for case in all_cases if re.search("graph|capture|behind-wait", case)],
        tenants.create_lease("third", 8192),
    )
    competitor.send_line("long-kernels")
    try:
        for program in [tenants.start(options, [PROGRAMS / "cases", case]) for case in cases]:
            program.finish(RESPONSE_TIMEOUT_SECONDS)
    finally:
        competitor.read_line(RESPONSE_TIMEOUT_SECONDS)
    return f"{len(cases)} cases"


def check_overhead(tenants: Tenants, alone: Process, native: Process, add_check: AddCheck) -> None:
    def compare_with_native(request: str) -> str:
        """Measures the total overhead, which includes the accounting."""
        rates = [float(send_request(program, request)) for program in (native, alone, alone, native)]
        fraction = (rates[1] + rates[2]) / (rates[0] + rates[3])
        return require(fraction > 0.99, f"{fraction:.2%} of native")

    def check_launch_overhead() -> str:
        """Processes differ by several percent, so one is timed. A lease on the GPU gives it a memory limit."""
        program, log_ratios = tenants.start([], [PROGRAMS / "micro"]), []
        send_request(program, "launch-sustained")
        time.sleep(harness.SPARE_WORKER_SECONDS)
        for round_index in range(OVERHEAD_ROUND_COUNT):
            unlimited_seconds = float(send_request(program, "launch-sustained"))
            tenants.create_lease(f"unused{round_index}", SMALL_SHARE_MIB)
            log_ratios.append(math.log(float(send_request(program, "launch-sustained")) / unlimited_seconds))
            tenants.release_all()
        program.kill()
        overhead, margin = (
            statistics.mean(log_ratios),
            2 * statistics.stdev(log_ratios) / math.sqrt(OVERHEAD_ROUND_COUNT),
        )
        return require(overhead - margin < 0.01, f"a memory limit adds {overhead:.1%} ± {margin:.1%}")

    add_check("alone.matmuls", lambda: compare_with_native("matmuls-short"))
    add_check("alone.training", lambda: compare_with_native("training-short"))
    alone.kill()
    native.kill()
    tenants.release_all()
    add_check("alone.launches", check_launch_overhead)


def main() -> int:
    options = harness.create_argument_parser(__doc__).parse_args()
    harness.build_programs("cases", "micro", "tenant")
    with harness.start_cluster(options.links, options.logs) as cluster:
        report = Report(cluster.log_directory)
        for link in options.links:

            def add_check(name: str, check: Callable[[], str], link: str = link) -> None:
                report.add(f"{name} [{link}]", run_check(check))

            tenants = Tenants(cluster, link)
            leases = [tenants.create_lease(f"t{index}", SHARE_MIB, 1 if index else 3) for index in range(TENANT_COUNT)]
            programs = [tenants.start(lease, build_module_command("tenant")) for lease in leases]
            native = cluster.start("tenant", NATIVE, build_module_command("tenant"))
            check_memory_limits(tenants, add_check)
            check_isolation(programs, native, add_check)
            check_weights(programs[0], programs[1], add_check)
            add_check("contention", functools.partial(check_cases_under_contention, tenants, programs[0]))
            for program in programs[1:]:
                program.kill()
            check_overhead(tenants, programs[0], native, add_check)
    print(f"{report.passed_count} passed, {len(report.failed)} failed")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
