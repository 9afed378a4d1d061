"""Checks on a real GPU that programs produce their native results through Outboard, bit for bit.

The groups for --only are demos, cases, hardware, host-memory (a subset of the previous two), torch, frameworks,
applications, lifecycle, and each framework, such as cupy-arrays. The default is all. With --links '' only the native
side runs.
"""

import argparse
import functools
import operator
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import applications
import exports
import frameworks
import harness
import lifecycle
from batches import Batch, Outcome, build_module_command, collect_output, run_check
from harness import NATIVE, NO_USERFAULTFD, PROGRAMS, Cluster
from namespaces import hide_gpu_devices
from process import Command, Failure
from report import Report

DEMOS = ["demo", "demo-shared"]
WORKLOADS = ["matmul", "resnet-inference", "resnet-training", "gpt2-decoding", "gpt2-training"]
TORCH = Batch(
    "torch", build_module_command("workloads"), {name: name for name in WORKLOADS}, timeout=40, startup_timeout=50
)
LLM = Batch("llm", build_module_command("llm_server"), {"llm-tokens": "llm-tokens"}, timeout=40, startup_timeout=50)
HOST_MEMORY_CASES = re.compile(
    r"pinned|register|managed|unflagged|flag-|pointer|host-(numa|pool|virtual)|host-function|share-a-page|random"
    r"|pitched-download|during-capture"
)
# The mode suffixes for each value of --userfaultfd.
MODE_SUFFIXES = {"on": [""], "off": [NO_USERFAULTFD], "both": ["", NO_USERFAULTFD]}


def create_framework_batches() -> list[Batch]:
    batches = []
    for module, checks in frameworks.CHECKS.items():
        name = module.replace("_", "-")
        requests = {f"{name}.{check.replace('_', '-')}": check.replace("_", "-") for check in checks}
        command = build_module_command("frameworks", module)
        batches.append(Batch(name, command, requests, timeout=50, startup_timeout=20))
    return batches


@dataclass(frozen=True)
class Program:
    command: Command
    timeout: float = 30
    # Extracts the part of the output that must match.
    normalize_output: Callable[[str], str] = str
    is_equal: Callable[[str, str], bool] = operator.eq
    # Whether the program initializes the client and exits normally, so that the client prints statistics.
    expects_stats: bool = True

    def run(self, cluster: Cluster, name: str, mode: str) -> Outcome:
        expects_stats = self.expects_stats and mode != NATIVE
        with cluster.start(name, mode, self.command, stats=True) as process:
            return run_check(
                lambda: self.normalize_output(
                    collect_output(process, expects_stats=expects_stats, timeout=self.timeout)
                )
            )


def list_cases(program: str) -> dict[str, Command]:
    names = subprocess.check_output([PROGRAMS / program, "--list"], text=True).split()
    return {name: [PROGRAMS / program, name] for name in names}


def check_no_unexpected_status(transcript: str) -> str:
    if unexpected := [line for line in transcript.splitlines() if "UNEXPECTED" in line]:
        raise Failure(", ".join(dict.fromkeys(unexpected)))
    return transcript


def create_program_groups(options: argparse.Namespace, work_directory: Path) -> dict[str, dict[str, Program]]:
    groups = {
        "demos": {name: Program([PROGRAMS / name], options.timeout) for name in DEMOS},
        "cases": {name: Program(command, options.timeout) for name, command in list_cases("cases").items()},
        "hardware": {
            name: Program(command, options.timeout, check_no_unexpected_status, expects_stats=False)
            for name, command in list_cases("hardware").items()
        },
        "applications": {},
    }
    groups["hardware"]["entry-points"] = Program(build_module_command("exports"), expects_stats=False)
    for name in applications.LAMMPS_INPUTS if options.lammps else []:
        command = applications.build_lammps_command(options.lammps, "-in", f"in.{name}")
        is_equal = applications.is_equal_to_last_digit if name == "rhodo" else operator.eq
        groups["applications"][f"lammps-{name}"] = Program(command, 90, applications.extract_thermodynamics, is_equal)
    if options.cudasw:
        command = applications.prepare_cudasw(options.cudasw, work_directory, 50_000)
        groups["applications"]["cudasw"] = Program(command, 90, applications.extract_scores)
    return groups


def check_devices_hidden(cluster: Cluster) -> str:
    """Without this check, a client that fell back on the real driver would pass every comparison."""
    process = cluster.spawn("hiding", hide_gpu_devices([PROGRAMS / "demo"]))
    outcome = run_check(lambda: collect_output(process, expects_stats=False))
    error = re.search(r"cudaGetDeviceProperties.* returned (\w+)", process.read_stderr())
    if not isinstance(outcome, Failure) or not error:
        raise process.create_failure("the native driver still finds a GPU with the device files hidden")
    return f"the native driver returns {error[1]}"


def compare_all(
    cluster: Cluster, report: Report, programs: dict[str, Program], batches: list[Batch], modes: list[str], jobs: int
) -> None:
    # A framework spends most of its time starting, so the batches of up to three modes all run at once.
    batch_pool, program_pool = ThreadPoolExecutor(3 * len(batches) + 1), ThreadPoolExecutor(jobs)
    try:
        program_runs = {
            name: {mode: program_pool.submit(program.run, cluster, name, mode) for mode in modes}
            for name, program in programs.items()
        }
        batch_runs = [{mode: batch_pool.submit(batch.run, cluster, mode) for mode in modes} for batch in batches]
        for name, runs in program_runs.items():
            report.add_comparison(name, {mode: run.result() for mode, run in runs.items()}, programs[name].is_equal)
        for runs_by_mode in batch_runs:
            outcomes_by_name: dict[str, dict[str, Outcome]] = {}
            for mode, run in runs_by_mode.items():
                for name, outcome in run.result().items():
                    outcomes_by_name.setdefault(name, {})[mode] = outcome
            for name, outcomes in outcomes_by_name.items():
                report.add_comparison(name, outcomes)
    finally:
        for pool in (batch_pool, program_pool):
            pool.shutdown(wait=False, cancel_futures=True)


def parse_options() -> argparse.Namespace:
    parser = harness.create_argument_parser(__doc__)
    add = parser.add_argument
    add("--jobs", type=int, default=8, help="number of CUDA programs to run at once; default: 8")
    add("--timeout", type=float, default=60, metavar="SECONDS", help="for each demo and case; default: 60")
    add("--userfaultfd", choices=MODE_SUFFIXES, default="on", help="whether the client may use it; default: on")
    add("--no-native", dest="native", action="store_false", help="skip the native runs, as the simulated GPU requires")
    add("--no-build", dest="build", action="store_false", help="use build/programs as it is")
    applications.add_options(parser)
    return parser.parse_args()


def main() -> int:
    options, start_time = parse_options(), time.monotonic()
    modes = [NATIVE] if options.native else []
    modes += [link + suffix for link in options.links for suffix in MODE_SUFFIXES[options.userfaultfd]]
    if options.build:
        harness.build_programs(*DEMOS, "cases", "hardware", "hold")

    with harness.start_cluster(options.links, options.logs) as cluster:
        programs = create_program_groups(options, cluster.work_directory)
        batches = {"torch": [TORCH, LLM], "frameworks": create_framework_batches()}
        groups = {group: list(members) for group, members in programs.items()} | {"lifecycle": list(lifecycle.CHECKS)}
        groups["host-memory"] = list(filter(HOST_MEMORY_CASES.search, groups["cases"] + groups["hardware"]))
        groups["demos"].append("hiding")
        groups["hardware"].append("coverage")
        for group, members in batches.items():
            groups[group] = [name for batch in members for name in batch.requests]
            groups |= {batch.name: list(batch.requests) for batch in members}
        names = harness.select_names(options.only or list(groups), groups)

        report = Report(cluster.log_directory)
        if "hiding" in names:
            report.add("hiding", run_check(lambda: check_devices_hidden(cluster)))
        selected = {name: program for group in programs.values() for name, program in group.items() if name in names}
        selected_batches = [batch.select_checks(names) for members in batches.values() for batch in members]
        selected_batches = [batch for batch in selected_batches if batch.requests]
        compare_all(cluster, report, selected, selected_batches, modes, options.jobs)
        if "coverage" in names:
            transcripts = (path.read_text() for path in cluster.log_directory.glob(f"*.{NATIVE}.out"))
            report.add("coverage", run_check(lambda: exports.check_coverage(transcripts)))
        for link in options.links:
            checks = lifecycle.Lifecycle(cluster, link)
            for name, check in lifecycle.CHECKS.items():
                if name in names:
                    report.add(f"{name} [{link}]", run_check(functools.partial(check, checks)))
            checks.close()
        if cluster.server and not cluster.server.is_running():
            report.add("gpu-serverd", cluster.server.create_failure("the server exited during the run"))

    seconds = time.monotonic() - start_time
    print(f"{report.passed_count} passed, {len(report.failed)} failed ({', '.join(modes)}) in {seconds:.0f} s")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
