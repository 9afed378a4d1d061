"""Steady-state measurements. Each program has one warmed-up process for each mode, and only one runs at a time."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from harness import NATIVE, SPARE_WORKER_SECONDS, Cluster
from machine import query_free_gpu_bytes
from process import Process
from rows import (
    APPLICATIONS,
    BASELINE,
    CALLS,
    CUDASW,
    FIRST_CONTEXT,
    GIB,
    HELD_OUT,
    HOST_MEMORY,
    LATENCY_MODES,
    LATENCY_ROWS,
    MANAGED_RESIDENT,
    MIB,
    PINNING,
    ROWS,
    SCALING,
    SWEEP,
    TCP_MODEL,
    THREADS,
    Row,
)
from runner import SAMPLE_TIMEOUT_SECONDS, START_TIMEOUT_SECONDS, Runner, get_link, map_in_parallel, rotate

# Four modes of this row nearly fill the GPU.
LARGEST_ROW = ROWS["gpt2-training"]
# The programs that free their GPU memory on the request "release".
RELEASING_PROGRAMS = ("torch", "host_memory")

# A row and a mode.
Task = tuple[Row, str]


@dataclass(frozen=True)
class Group:
    """Rows and modes that alternate with each other in every round."""

    rows: Sequence[Row]
    modes: Sequence[str]
    round_count: int

    @property
    def tasks(self) -> list[Task]:
        return [(row, mode) for mode in self.modes for row in self.rows]


class ProcessPool:
    def __init__(self, runner: Runner, clusters: dict[str, Cluster]) -> None:
        self._runner, self._clusters = runner, clusters
        # These two are keyed by program and mode.
        self._processes: dict[tuple[str, str], Process] = {}
        self._restarted: set[tuple[str, str]] = set()
        # Whether each task that has been warmed up has succeeded so far.
        self._is_working: dict[Task, bool] = {}

    def _start(self, program: str, mode: str, name: str) -> None:
        command = ["env", *self._runner.jax_cache_variables, *self._runner.build_command(program)]
        self._processes[program, mode] = self._runner.start_program(self._clusters[mode], mode, program, name, command)

    def warm_up(self, task: Task) -> None:
        """Restarts a process that has exited, once, so that one failed row does not fail the remaining rows."""
        if task in self._is_working:
            return
        row, mode = task
        key = row.program, mode
        if key not in self._processes:
            self._start(row.program, mode, row.program)
        elif not self._processes[key].is_running() and key not in self._restarted:
            self._restarted.add(key)
            self._start(row.program, mode, f"{row.program}-restarted")
        value = self._runner.request_value(self._processes[key], row.request, START_TIMEOUT_SECONDS)
        self._is_working[task] = value is not None

    def take_sample(self, row: Row, mode: str) -> float | None:
        if not self._is_working[row, mode]:
            return None
        value = self._runner.request_value(self._processes[row.program, mode], row.request)
        self._is_working[row, mode] = value is not None
        return value

    def release_other_modes(self, group: Group) -> None:
        """Frees the memory that the program of `group` holds in the modes that `group` does not use."""
        program = group.rows[0].program
        if program not in RELEASING_PROGRAMS:
            return
        modes = [mode for name, mode in self._processes if name == program and mode not in group.modes]
        idle = [process for mode in modes if (process := self._processes[program, mode]).is_running()]
        map_in_parallel(lambda process: self._runner.request_value(process, "release"), idle)
        for task in [(row, mode) for row, mode in self._is_working if row.program == program and mode in modes]:
            del self._is_working[task]

    def stop_except(self, programs: set[str]) -> None:
        """Stops the processes of every other program, to free their GPU memory."""
        stopping = [self._processes.pop(key) for key in list(self._processes) if key[0] not in programs]
        map_in_parallel(
            lambda process: self._runner.try_run(process.log.stem, lambda: process.finish(SAMPLE_TIMEOUT_SECONDS)),
            stopping,
        )


def measure_groups(runner: Runner, part: str, groups: Sequence[Group]) -> None:
    first_tasks = {(row.program, mode): (row, mode) for group in reversed(groups) for row, mode in group.tasks}
    with runner.start_clusters(part, list(dict.fromkeys(mode for _, mode in first_tasks))) as clusters:
        pool = ProcessPool(runner, clusters)
        # Start-up uses every core, so it must finish before anything is timed.
        map_in_parallel(pool.warm_up, first_tasks.values())
        time.sleep(SPARE_WORKER_SECONDS if first_tasks else 0)
        runner.log(f"{part}: started")
        for index, group in enumerate(groups):
            if runner.is_past_time_limit():
                names = dict.fromkeys(row.name for later in groups[index:] for row in later.rows)
                runner.report_failure(part, f"time limit reached before {','.join(names)}")
                break
            pool.stop_except({row.program for later in groups[index:] for row in later.rows})
            pool.release_other_modes(group)
            map_in_parallel(pool.warm_up, group.tasks)
            for round_index in range(group.round_count):
                values = {task: pool.take_sample(*task) for task in rotate(group.tasks, round_index)}
                for row in group.rows:
                    runner.record(part, row.name, {mode: values[row, mode] for mode in group.modes})
            if group.rows[0] not in SWEEP:
                runner.log(f"{part}: {group.rows[0].name}")
        pool.stop_except(set())


def calibrate_tcp_model(runner: Runner) -> None:
    """The latency is what TCP adds to a read over the model with no latency. The rates are those of pinned copies."""
    with runner.start_clusters("tcp-model", ["rdma@0", "tcp"]) as clusters:
        pool = ProcessPool(runner, clusters)
        read, *copies = (ROWS[name] for name in ("read", "pinned-upload", "pinned-download"))
        tasks = [(read, "rdma@0"), (read, "tcp"), *((copy, "tcp") for copy in copies)]
        map_in_parallel(pool.warm_up, tasks[:2])
        for task in tasks[2:]:
            pool.warm_up(task)
        time.sleep(SPARE_WORKER_SECONDS)
        rounds = [[pool.take_sample(*task) for task in tasks] for _ in range(runner.reduced_round_count)]
    if all(map(all, rounds)):
        model_read, tcp_read, *copy_seconds = (median(filter(None, values)) for values in zip(*rounds, strict=True))
        latency = max(0, tcp_read - model_read) * 1e6
        upload_rate, download_rate = map(copies[0].convert_to_unit, copy_seconds)
        runner.fabrics[TCP_MODEL] = latency, upload_rate, download_rate
        runner.record("tcp-model", "fabric", {"delay": latency, "up": upload_rate, "down": download_rate})


def measure_host_memory(runner: Runner) -> None:
    """At most three processes hold a large allocation at a time, and only if the GPU has that much memory free."""
    groups, modes = [], runner.modes
    rows = runner.select_rows([MANAGED_RESIDENT, *HOST_MEMORY])
    # The smallest size is the reference for the others, and is the row with which every process starts at once.
    rows += [sizes[0] for sizes in SCALING.values() if sizes[0] not in rows and set(sizes) & set(rows)]
    # The Python programs exit first, and the largest allocations come last.
    for row in sorted(rows, key=lambda row: (row.program == "host_memory", row.size_bytes > GIB)):
        if row.size_bytes <= GIB or runner.options.brief:
            groups.append(Group([row], modes, 1 if row == MANAGED_RESIDENT else runner.options.rounds))
        elif (free_bytes := query_free_gpu_bytes()) < (min(len(modes), 3) + 1) * row.size_bytes:
            runner.report_failure(row.name, f"the GPU has only {free_bytes} bytes free")
        else:
            for index in range(1, len(modes), 2):
                groups.append(Group([row], [NATIVE, *modes[index : index + 2]], runner.options.rounds))
    measure_groups(runner, "host-memory", groups)


def _sort_by_memory(rows: list[Row]) -> list[Row]:
    """Runs PyTorch after the other programs have exited and freed their GPU memory."""
    return sorted(rows, key=lambda row: (row.program == "torch", row == LARGEST_ROW))


def measure_calls_and_applications(runner: Runner) -> None:
    options = runner.options
    rows = [row for row in runner.select_rows(CALLS + APPLICATIONS) if row not in (FIRST_CONTEXT, CUDASW)]
    if rows and {"tcp", "rdma"} <= set(runner.modes) and options.tcp_model:
        calibrate_tcp_model(runner)
    modes = runner.modes + [link + BASELINE for link in options.links if options.baseline]
    groups = []
    for row in _sort_by_memory(rows):
        # The calls are the noisiest rows, and the cheapest to repeat.
        round_count = 3 * options.rounds if options.quick and row in CALLS else options.rounds
        if row != LARGEST_ROW:
            groups.append(Group([row], modes + [TCP_MODEL] * (TCP_MODEL in runner.fabrics), round_count))
        elif len(modes) <= 4:
            groups.append(Group([row], modes, round_count))
        else:
            for link in options.links:
                groups.append(Group([row], [mode for mode in modes if get_link(mode) in (NATIVE, link)], round_count))
    measure_groups(runner, "steady", groups)


def measure_held_out(runner: Runner) -> None:
    groups = [Group([row], runner.modes, runner.options.rounds) for row in runner.select_rows(HELD_OUT)]
    measure_groups(runner, "further", groups)


def measure_latency(runner: Runner) -> None:
    rows = _sort_by_memory(runner.select_rows(LATENCY_ROWS))
    groups = [Group([row], [NATIVE, *LATENCY_MODES], runner.reduced_round_count) for row in rows]
    measure_groups(runner, "delay", groups)


def measure_sweep(runner: Runner) -> None:
    """These rows are one part because the largest copies also need the pinned memory, and pinning it is slow."""
    copies = [row for row in SWEEP if not runner.options.brief or row.size_bytes <= MIB]
    row_groups: list[Sequence[Row]] = [*PINNING, *([row] for row in THREADS + copies)]
    measure_groups(runner, "sweep", [Group(rows, runner.modes, runner.reduced_round_count) for rows in row_groups])
