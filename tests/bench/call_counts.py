"""Counts the calls and bytes on the link in steady state, as the difference in `--stats` between two run lengths.

Nothing here is timed, so the runs are concurrent, and their waiting times are not meaningful.
"""

import re
from collections import Counter

import lammps_rows
from harness import Cluster
from rows import APPLICATIONS, ROWS, Row
from runner import SAMPLE_TIMEOUT_SECONDS, START_TIMEOUT_SECONDS, Runner, map_in_parallel

CALL_PATTERN = re.compile(r"^(\w+) +\w+ +(\d+) +(\d+) +[\d.]+$", re.MULTILINE)
COUNTER_PATTERN = re.compile(r"^(rdma [a-z ]+): (\d+)$", re.MULTILINE)
MAX_PRINTED_CALLS = 14
SAMPLE_COUNTS = (1, 3)
STEP_COUNTS = (20, 120)


def _parse_counts(log: str) -> Counter[str]:
    counts = Counter[str]()
    for call, count, replies in CALL_PATTERN.findall(log):
        counts.update({call: int(count), f"{call} replies": int(replies)})
    for name, count in COUNTER_PATTERN.findall(log):
        counts[name] += int(count)
    return counts


def _count_calls(runner: Runner, cluster: Cluster, link: str, row: Row, sample_count: int) -> Counter[str]:
    command = ["env", *runner.jax_cache_variables, *runner.build_command(row.program)]
    if row.program == "jax":
        # Compilation would dominate the difference, so an uncounted run fills the cache.
        with runner.start_program(cluster, link, row.program, f"{row.name}-{sample_count}-first", command) as process:
            process.request(row.request, START_TIMEOUT_SECONDS)
    with runner.start_program(cluster, link, row.program, f"{row.name}-{sample_count}", command, stats=True) as process:
        for _ in range(sample_count):
            process.request(row.request, START_TIMEOUT_SECONDS)
        process.finish(SAMPLE_TIMEOUT_SECONDS)
        return _parse_counts(process.read_stderr())


def print_stats(runner: Runner, names: list[str]) -> None:
    """Uses the last of --links. Each row has its own server, so that the leases fit."""
    link = runner.options.links[-1]
    modes = {name: f"{link}@{name}" for name in names}

    def run_task(task: tuple[str, int]) -> Counter[str] | None:
        name, sample_count = task
        return runner.try_run(name, lambda: _count_calls(runner, clusters[modes[name]], link, ROWS[name], sample_count))

    with runner.start_clusters("stats", list(modes.values())) as clusters:
        runs = map_in_parallel(run_task, [(name, sample_count) for name in names for sample_count in SAMPLE_COUNTS])
    for name, short_run, long_run in zip(names, runs[::2], runs[1::2], strict=True):
        if short_run is None or long_run is None:
            continue
        per_sample = {
            key: count / (SAMPLE_COUNTS[1] - SAMPLE_COUNTS[0]) for key, count in (long_run - short_run).items()
        }
        calls = [key for key in per_sample if " " not in key]
        calls.sort(key=lambda call: (per_sample.get(f"{call} replies", 0), per_sample[call]), reverse=True)
        print(f"\nOne sample of {name} over {link}, as calls/replies:")
        print(
            ", ".join(
                f"{call} {per_sample[call]:.0f}/{per_sample.get(f'{call} replies', 0):.0f}"
                for call in calls[:MAX_PRINTED_CALLS]
            )
        )
        print(
            ", ".join(f"{key} {count:.0f}" for key, count in per_sample.items() if key.startswith("rdma ")), flush=True
        )


def measure_traffic(runner: Runner) -> None:
    """Records the bulk bytes per LAMMPS step, in both directions together, from the RDMA link's counters."""
    rows = [row for row in runner.select_rows(APPLICATIONS) if row.program == "lammps"]

    def count_bulk_bytes(row: Row, steps: int) -> int:
        name, bench_directory = row.name.removeprefix("lammps-"), runner.options.lammps
        command = lammps_rows.build_command(bench_directory, name)
        with runner.start_program(
            clusters["rdma"], "rdma", row.program, f"{name}-{steps}", command, stats=True
        ) as process:
            process.send_line(f"{lammps_rows.read_setup(bench_directory, name)}\nrun {steps}")
            process.finish(START_TIMEOUT_SECONDS)
            return sum(
                count for key, count in _parse_counts(process.read_stderr()).items() if key.startswith("rdma bytes")
            )

    with runner.start_clusters("traffic", ["rdma"]) as clusters:
        tasks = [(row, steps) for row in rows for steps in STEP_COUNTS]
        totals = map_in_parallel(lambda task: runner.try_run(task[0].name, lambda: count_bulk_bytes(*task)), tasks)
    for row, short_run, long_run in zip(rows, totals[::2], totals[1::2], strict=True):
        runner.record(
            "traffic",
            row.name,
            {"rdma": (long_run - short_run) / (STEP_COUNTS[1] - STEP_COUNTS[0]) if short_run and long_run else None},
        )
