"""Runs NVIDIA's cuda-samples natively and through Outboard, and lists those that pass natively but not remotely.

CHECKOUT is a checkout of v13.0 that has already been built with CMake. A sample passes if it exits with status 0. Its
arguments come from the checkout's test_args.json, which also marks the samples that need a display or several GPUs.
"""

import functools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import harness
from batches import Outcome, run_check
from harness import NATIVE, Cluster
from process import Failure
from report import Report


@dataclass(frozen=True)
class Sample:
    executable: Path
    # The arguments of each run.
    argument_lists: list[list[str]]

    def run(self, cluster: Cluster, mode: str, timeout: float) -> str:
        """Returns the elapsed time. Samples find their data files relative to their own directory."""
        name, start_time = self.executable.name, time.monotonic()
        for index, arguments in enumerate(self.argument_lists):
            # Samples print their errors on standard output, and a failure quotes standard error.
            command = ["sh", "-c", 'exec "$@" >&2', "sh", f"./{name}", *arguments]
            with cluster.start(f"{name}.{index}", mode, ["env", "-C", self.executable.parent, *command]) as process:
                process.finish(timeout)
        return f"{time.monotonic() - start_time:.0f} s"


def is_program(path: Path) -> bool:
    if not path.is_file() or not os.access(path, os.X_OK) or path.suffix or "CMakeFiles" in path.parts:
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def find_samples(checkout: Path, build_directory: Path) -> dict[str, Sample]:
    settings_by_name = json.loads((checkout / "test_args.json").read_text())
    samples = {}
    for path in filter(is_program, sorted(build_directory.rglob("*"))):
        settings = settings_by_name.get(path.name, {})
        if not settings.get("skip") and settings.get("min_gpus", 1) == 1:
            runs = settings.get("runs", [settings])
            samples[path.name] = Sample(path.resolve(), [run.get("args", []) for run in runs if not run.get("skip")])
    return samples


def main() -> int:
    parser = harness.create_argument_parser(__doc__)
    add = parser.add_argument
    add("checkout", type=Path, metavar="CHECKOUT")
    add("--build-directory", type=Path, metavar="DIR", help="where the executables are; default: anywhere in CHECKOUT")
    add("--skip", type=harness.split_commas, default=[], metavar="NAMES", help="comma-separated samples to leave out")
    add("--jobs", type=int, default=8, help="number of samples to run at once; default: 8")
    add("--timeout", type=float, default=60, metavar="SECONDS", help="for each run of a sample; default: 60")
    options, start_time = parser.parse_args(), time.monotonic()
    if not (options.checkout / "test_args.json").exists():
        sys.exit(f"{options.checkout} is not a checkout of cuda-samples: test_args.json is missing")
    build_directory = options.build_directory or options.checkout
    if not (samples := find_samples(options.checkout, build_directory)):
        sys.exit(f"{build_directory} holds no executable; build the samples first")
    names = harness.select_names(options.only or ["all"], {"all": list(samples)})

    with harness.start_cluster(options.links, options.logs) as cluster:

        def run_in_each_mode(sample: Sample) -> dict[str, Outcome]:
            """The modes run one after another, because samples write files and use fixed shared-memory names."""
            outcomes: dict[str, Outcome] = {}
            for mode in (NATIVE, *options.links):
                outcomes[mode] = run_check(functools.partial(sample.run, cluster, mode, options.timeout))
                if isinstance(outcomes[NATIVE], Failure):
                    break
            return outcomes

        report, excluded = Report(cluster.log_directory), []
        pool = ThreadPoolExecutor(options.jobs)
        try:
            runs = {pool.submit(run_in_each_mode, samples[name]): name for name in names if name not in options.skip}
            for run in as_completed(runs):
                name, outcomes = runs[run], run.result()
                if isinstance(outcomes[NATIVE], Failure):
                    excluded.append(f"{name} ({str(outcomes[NATIVE]).splitlines()[0]})")
                else:
                    # The outcomes are times, which need not match.
                    report.add_comparison(name, outcomes, lambda _native, _remote: True)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    print(f"{len(excluded)} fail natively, and were not run remotely: {', '.join(sorted(excluded))}")
    print(f"{report.passed_count} pass natively and on every link, in {time.monotonic() - start_time:.0f} s")
    print(f"Pass natively but not remotely: {', '.join(sorted(report.failed)) or 'none'}")
    return 0 if report.passed_count and not report.failed else 1


if __name__ == "__main__":
    sys.exit(main())
