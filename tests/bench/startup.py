"""Measurements that need a new process for each sample."""

import contextlib
import re
import time
from functools import partial
from queue import Empty, SimpleQueue

import applications
import lammps_rows
from harness import NATIVE, SPARE_WORKER_SECONDS, Cluster
from process import Command, Failure
from rows import APPLICATIONS, CUDASW, FIRST_CONTEXT, Row
from runner import SAMPLE_TIMEOUT_SECONDS, START_TIMEOUT_SECONDS, Runner, map_in_parallel, rotate

# Destroying a context delays the creation of another.
TEARDOWN_SECONDS = 0.3


def measure_first_context(runner: Runner) -> None:
    if not runner.select_rows([FIRST_CONTEXT]):
        return
    with runner.start_clusters("context", runner.modes) as clusters:
        for round_index in range(runner.reduced_round_count):
            # Each server replaces its spare worker meanwhile.
            time.sleep(SPARE_WORKER_SECONDS + TEARDOWN_SECONDS)
            values = {}
            for mode, cluster in clusters.items():
                time.sleep(TEARDOWN_SECONDS)
                with runner.start_program(cluster, mode, "micro", f"micro{round_index}") as process:
                    values[mode] = runner.request_value(process, FIRST_CONTEXT.name)
                    runner.try_run(FIRST_CONTEXT.name, partial(process.finish, SAMPLE_TIMEOUT_SECONDS))
            runner.record("steady", FIRST_CONTEXT.name, values)


def _time_process(runner: Runner, cluster: Cluster, mode: str, row: Row, command: Command = ()) -> tuple[float, str]:
    """Returns the seconds from start to exit, and the output. Without `command`, the row's program takes one sample."""
    start_time = time.monotonic()
    with runner.start_program(cluster, mode, row.program, row.name, command) as process:
        if not command:
            process.request(row.name, START_TIMEOUT_SECONDS)
        output = process.finish(START_TIMEOUT_SECONDS)
        return time.monotonic() - start_time, "\n".join(output)


def _time_application(runner: Runner, clusters: dict[str, Cluster], row: Row) -> None:
    command: Command = ()
    if row.program == "lammps":
        name = row.name.removeprefix("lammps-")
        command = [*lammps_rows.build_command(runner.options.lammps, name), "-in", f"in.{name}"]
    values = {}
    # A native run separates any two runs on a link, which gives the server time to replace the spare worker.
    for mode, cluster in clusters.items():
        outcome = runner.try_run(f"{row.name} [{mode}]", partial(_time_process, runner, cluster, mode, row, command))
        values[mode] = outcome[0] if outcome else None
    runner.record("whole", row.name, values)


def measure_start_to_exit(runner: Runner) -> None:
    """Start-up mostly uses one core, so several applications run at once, each against its own servers."""
    modes = [NATIVE, *runner.options.whole_links]
    pending_rows: SimpleQueue[Row] = SimpleQueue()
    for row in [row for row in runner.select_rows(APPLICATIONS) if row.in_suite] * runner.options.rounds:
        pending_rows.put(row)

    def run_pending_rows(clusters: dict[str, Cluster]) -> None:
        with contextlib.suppress(Empty):
            while True:
                _time_application(runner, clusters, pending_rows.get_nowait())

    with contextlib.ExitStack() as stack:
        job_clusters = [
            stack.enter_context(runner.start_clusters(f"whole{job_index}", modes))
            for job_index in range(runner.options.jobs)
        ]
        time.sleep(SPARE_WORKER_SECONDS)
        try:
            map_in_parallel(run_pending_rows, job_clusters)
        finally:
            with contextlib.suppress(Empty):
                while True:
                    pending_rows.get_nowait()


def measure_cudasw(runner: Runner) -> None:
    """Each run yields both the search time that CUDASW++ reports and the time from start to exit."""
    if not runner.select_rows([CUDASW]):
        return

    def run_search(mode: str) -> tuple[float, float]:
        seconds, output = _time_process(runner, clusters[mode], mode, CUDASW, command)
        if not (total := re.search(r"Total time: (\S+) s", output)):
            raise Failure(f"no total time in the output: {output[-400:]}")
        return float(total[1]), seconds

    with runner.start_clusters("cudasw", runner.modes) as clusters:
        command = applications.prepare_cudasw(runner.options.cudasw, clusters[NATIVE].work_directory, 500_000)
        for round_index in range(runner.reduced_round_count):
            runs = {
                mode: runner.try_run(f"cudasw [{mode}]", partial(run_search, mode))
                for mode in rotate(runner.modes, round_index)
            }
            for index, part in enumerate(("steady", "whole")):
                runner.record(part, CUDASW.name, {mode: run[index] if run else None for mode, run in runs.items()})
