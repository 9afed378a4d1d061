"""State and helpers shared by the benchmark's parts: a server for each mode, program commands and error handling."""

import argparse
import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import harness
from harness import NATIVE, Cluster
from process import Command, Failure, Process
from rows import BASELINE, LATENCY_MODES, LEASE_GIB, Row
from samples import Recorder

START_TIMEOUT_SECONDS = 90
SAMPLE_TIMEOUT_SECONDS = 20

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_parallel(action: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    pool = ThreadPoolExecutor(64)
    try:
        return list(pool.map(action, items))
    finally:
        # After an interrupt, the threads finish only once their processes have been killed.
        pool.shutdown(wait=False)


def rotate(items: Sequence[Item], round_index: int) -> list[Item]:
    """Returns the order of `items` in a round, so that no item is always first."""
    first = round_index % len(items)
    return [*items[first:], *items[:first]]


def get_link(mode: str) -> str:
    return mode.partition("@")[0]


class Runner:
    def __init__(self, options: argparse.Namespace, recorder: Recorder, names: list[str], jax_cache: Path) -> None:
        self.options, self.record, self._selected_names = options, recorder.add, names
        self.modes: list[str] = [NATIVE, *options.links]
        # For the rows whose samples take seconds.
        self.reduced_round_count: int = min(options.rounds, 3)
        # The round trip in µs, and the upload and download rates in GB/s, of each mode that sets them.
        self.fabrics: dict[str, tuple[float, float, float]] = {
            mode: (latency, 25, 25) for mode, latency in LATENCY_MODES.items()
        }
        # Environment variables that make every mode of a JAX row run the same kernels.
        self.jax_cache_variables = [
            f"JAX_COMPILATION_CACHE_DIR={jax_cache}",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0",
        ]
        self.has_failed = False
        self._start_time = time.monotonic()

    def log(self, message: str) -> None:
        print(f"{time.monotonic() - self._start_time:4.0f} s  {message}", file=sys.stderr, flush=True)

    def report_failure(self, subject: str, reason: object) -> None:
        self.has_failed = True
        self.log(f"FAIL  {subject}: {reason}")

    def is_past_time_limit(self) -> bool:
        return bool(self.options.time_limit and time.monotonic() > self._start_time + self.options.time_limit)

    def select_rows(self, rows: Iterable[Row]) -> list[Row]:
        return [row for row in rows if row.name in self._selected_names]

    def try_run(self, subject: str, action: Callable[[], Result]) -> Result | None:
        """Returns the result of `action`, or reports its failure and returns `None`."""
        try:
            return action()
        except Failure as failure:
            self.report_failure(subject, failure)
            return None

    def request_value(self, process: Process, request: str, timeout: float = SAMPLE_TIMEOUT_SECONDS) -> float | None:
        subject = f"{request} [{process.log.parent.name}/{process.log.stem}]"
        return self.try_run(subject, lambda: float(process.request(request, timeout)))

    @contextlib.contextmanager
    def start_clusters(self, part: str, modes: Sequence[str]) -> Iterator[dict[str, Cluster]]:
        """Gives each mode its own server, and so its own spare worker and lease capacity."""
        with contextlib.ExitStack() as stack:
            yield {
                mode: stack.enter_context(
                    harness.start_cluster(
                        [] if mode == NATIVE else [get_link(mode)],
                        self.options.logs and self.options.logs / part / mode,
                        dist=self.options.baseline if mode.endswith(BASELINE) else harness.DIST,
                    )
                )
                for mode in modes
            }

    def build_command(self, program: str) -> Command:
        module = {"arrays": "array", "further": "held_out"}.get(program, program)
        script: Command = [sys.executable, Path(__file__).with_name(f"{module}_rows.py")]
        commands: dict[str, Command] = {
            "micro": [harness.PROGRAMS / "micro"],
            "patterns": [harness.PROGRAMS / "patterns"],
            "pinning": [harness.PROGRAMS / "micro", "64" if self.options.brief else "8192"],
            "host_memory": [harness.PROGRAMS / "host_memory", *(["4"] if self.options.brief else [])],
            "llm": [sys.executable, harness.ROOT / "tests/gpu/llm_server.py"],
            "lammps": [*script, self.options.lammps],
        }
        return commands.get(program, script)

    def start_program(
        self, cluster: Cluster, mode: str, program: str, name: str = "", command: Command = (), *, stats: bool = False
    ) -> Process:
        command = command or self.build_command(program)
        if mode in self.fabrics:
            latency, upload_rate, download_rate = self.fabrics[mode]
            rates = [f"FABRIC_GB_PER_S={upload_rate}", f"FABRIC_READ_GB_PER_S={download_rate}"]
            command = ["env", f"FABRIC_ROUND_TRIP_US={latency}", *rates, *command]
        lease = ["--gpus", "1", "--gpu-memory", f"{LEASE_GIB[program]}GiB"] if self.options.leases else []
        return cluster.start(name or program, get_link(mode), command, stats=stats, options=lease)
