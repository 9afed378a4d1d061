"""Checks on a real GPU that profilers and monitoring tools show through Outboard what they show natively.

The names for --only are profilers, monitors and trace. monitors needs the packages nvitop and gpustat, and trace needs
--lammps.
"""

import argparse
import json
import os
import re
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import applications
import harness
from batches import build_module_command, collect_output, run_check
from harness import NATIVE, PROGRAMS, Cluster
from process import Command, Failure
from report import Report, describe_differences

TIMEOUT_SECONDS = 60
MAX_DURATION_ERROR = 0.05
PROFILED_WORKLOADS = {"torch": ["resnet-training", "gpt2-decoding"], "jax": ["jax"]}
MONITORS: dict[str, Command] = {
    "nvidia-smi": ["nvidia-smi"],
    "nvidia-smi -q": ["nvidia-smi", "-q"],
    "nvitop": [sys.executable, "-m", "nvitop", "--once"],
    "gpustat": [sys.executable, "-m", "gpustat", "--show-all"],
}
TRACE_ROUND_COUNT = 3

# The count and the total microseconds of each kernel.
Kernels = dict[str, tuple[int, float]]


def compare_kernels(native: Kernels, remote: Kernels) -> str:
    native_counts, remote_counts = (
        "\n".join(f"{count} {name}" for name, (count, _) in sorted(kernels.items())) for kernels in (native, remote)
    )
    if not native or native_counts != remote_counts:
        raise describe_differences(native_counts or "no kernels", remote_counts)
    ratio = sum(total for _, total in remote.values()) / sum(total for _, total in native.values())
    summary = f"{sum(count for count, _ in native.values())} kernels, total duration {ratio:.3f} of native"
    if abs(ratio - 1) > MAX_DURATION_ERROR:
        raise Failure(summary)
    return summary


def check_profilers(cluster: Cluster, report: Report, options: argparse.Namespace) -> None:
    modes = [NATIVE, *options.links]
    outputs = {}
    for mode in modes:
        process = cluster.start("profile", mode, [PROGRAMS / "profile"])
        outputs[mode] = run_check(partial(collect_output, process, expects_stats=False))
    report.add_comparison("cupti", outputs)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    processes = {
        name: {mode: cluster.start(f"profile-{name}", mode, build_module_command("profiles", name)) for mode in modes}
        for name in PROFILED_WORKLOADS
    }
    for name, workloads in PROFILED_WORKLOADS.items():
        for workload in workloads:
            for process in processes[name].values():
                process.read_line(TIMEOUT_SECONDS)
            kernels = {}
            for mode, process in processes[name].items():
                process.send_line("")
                kernels[mode] = json.loads(process.read_line(TIMEOUT_SECONDS))[workload]
            for link in options.links:
                report.add(f"{workload} [{link}]", run_check(partial(compare_kernels, kernels[NATIVE], kernels[link])))
        for process in processes[name].values():
            process.finish(TIMEOUT_SECONDS)


def run_monitor(cluster: Cluster, mode: str, command: Command, pid: str) -> str:
    """Returns the output without its readings, and without the processes other than `pid`."""
    output = collect_output(cluster.start("monitor", mode, command), expects_stats=False)
    if not re.search(rf"\b{pid}\b", output) or "Not Found" in output:
        raise Failure(f"process {pid} is not listed, or a function is missing: {output[-600:]}")
    # Natively, the server's spare worker is listed too.
    output = re.sub(r" \S+:gpu-serverd\S*", "", output)
    output = re.sub(
        r"( +GPU instance ID.*\n.*\n.*\n.*\n)? *.*gpu-serverd.*\n( +Used GPU Memory.*\n)?", "", output + "\n"
    )
    return re.sub(r"[\d.]+|(?<=: )(Not )?Active|[\u2580-\u259f ]", "", output)


def check_monitors(cluster: Cluster, report: Report, options: argparse.Namespace) -> None:
    outputs: dict[str, dict[str, str | Failure]] = {name: {} for name in MONITORS}
    for mode in [NATIVE, *options.links]:
        with cluster.start("hold", mode, ["sh", "-c", 'echo $$; exec "$0" 256', PROGRAMS / "hold"]) as holder:
            pid, _ = holder.read_line(TIMEOUT_SECONDS), holder.read_line(TIMEOUT_SECONDS)
            for name, command in MONITORS.items():
                outputs[name][mode] = run_check(partial(run_monitor, cluster, mode, command, pid))
    for name, outcomes in outputs.items():
        report.add_comparison(name, outcomes)


def check_lammps_trace(cluster: Cluster, link: str, bench_directory: Path) -> str:
    scale = [word for axis in "xyz" for word in ("-var", axis, "2")]
    command = applications.build_lammps_command(bench_directory, "-in", "in.lj", *scale)
    path = cluster.log_directory / f"lammps.{link}.json"
    loop_seconds: dict[bool, list[float]] = {False: [], True: []}
    for is_traced in [False, True] * TRACE_ROUND_COUNT:
        process = cluster.start("lammps", link, command, stats=True, options=["--trace", str(path)] * is_traced)
        loop_time = re.findall(r"Loop time of (\S+)", collect_output(process, expects_stats=True))[0]
        loop_seconds[is_traced].append(float(loop_time))
    kernel_count = sum(event.get("cat") == "kernel" for event in json.loads(path.read_text()))
    launch_count = int(re.findall(r"^cuLaunchKernel +posted +(\d+)", process.read_stderr(), re.MULTILINE)[-1])
    if kernel_count != launch_count:
        raise Failure(f"the trace has {kernel_count} kernels for {launch_count} launches")
    ratio = statistics.median(loop_seconds[True]) / statistics.median(loop_seconds[False])
    return f"{kernel_count} kernels; a traced step takes {ratio:.3f} times as long"


def check_trace(cluster: Cluster, report: Report, options: argparse.Namespace) -> None:
    if not options.lammps:
        raise Failure("--lammps is required")
    for link in options.links:
        report.add(f"trace [{link}]", run_check(partial(check_lammps_trace, cluster, link, options.lammps)))


CHECKS: dict[str, Callable[[Cluster, Report, argparse.Namespace], None]] = {
    "profilers": check_profilers,
    "monitors": check_monitors,
    "trace": check_trace,
}


def main() -> int:
    parser = harness.create_argument_parser(__doc__)
    applications.add_options(parser)
    options = parser.parse_args()
    harness.build_programs("hold", "profile")
    has_failed = False
    for name in harness.select_names(options.only or list(CHECKS), {"all": list(CHECKS)}):
        with harness.start_cluster(options.links, options.logs and options.logs / name) as cluster:
            report = Report(cluster.log_directory)
            try:
                CHECKS[name](cluster, report, options)
            except Failure as failure:
                report.add(name, failure)
            has_failed |= bool(report.failed)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
