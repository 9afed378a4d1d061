"""Times CUDA work natively and through Outboard on a real GPU, saves the samples, and prints Markdown tables.

docs/development/benchmarks.md describes the parts. A missed target is marked but is not an error.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpu"))

import applications
import call_counts
import harness
import resource_limits
import samples
import startup
import steady_state
import tables
from machine import describe_machine
from rows import ROWS
from runner import Runner

PARTS = {
    "steady": steady_state.measure_calls_and_applications,
    "host-memory": steady_state.measure_host_memory,
    "context": startup.measure_first_context,
    "cudasw": startup.measure_cudasw,
    "whole": startup.measure_start_to_exit,
    "delay": steady_state.measure_latency,
    "sweep": steady_state.measure_sweep,
    "crowd": resource_limits.measure_oversubscription,
    "memory": resource_limits.measure_memory,
    "traffic": call_counts.measure_traffic,
    "further": steady_state.measure_held_out,
}
QUICK_DEFAULTS = {"parts": ["steady"], "rounds": 3, "tcp_model": False, "time_limit": 135}


def parse_options() -> argparse.Namespace:
    parser = harness.create_argument_parser(__doc__)
    add, split = parser.add_argument, harness.split_commas
    default_parts = [part for part in PARTS if part != "further"]
    default_jobs = max(1, (os.cpu_count() or 1) // 4)
    add("--parts", type=split, default=default_parts, help=f"any of {','.join(PARTS)}; default: all but further")
    add("--samples", type=Path, default=harness.ROOT / "build/samples.jsonl", metavar="FILE", help="file to append to")
    add("--rounds", type=int, default=9, help="samples of each row in each mode; the slow parts take at most 3")
    add("--baseline", type=Path, metavar="DIST", help="another build's dist directory, also timed in the part steady")
    add("--quick", action="store_true", help="default to --parts steady --rounds 3 --no-tcp-model --time-limit 135")
    add("--time-limit", type=float, metavar="SECONDS", help="start no steady-state row after this time")
    add("--whole-links", type=split, default=["shm"], metavar="LINKS", help="links for the part whole; default: shm")
    add("--jobs", type=int, default=default_jobs, help="number of applications to run at once in the part whole")
    add("--stats", type=split, default=[], metavar="ROWS", help="print these rows' call counts over the last link")
    add("--no-leases", dest="leases", action="store_false", help="run without a lease, and so without a memory limit")
    add("--no-tcp-model", dest="tcp_model", action="store_false", help="omit the modelled fabric that matches TCP")
    add("--no-build", dest="build", action="store_false", help="use build/programs as it is")
    add("--brief", action="store_true", help="use small sizes, to test the benchmark itself on the simulated GPU")
    add("--quiet", action="store_true", help="print no tables")
    applications.add_options(parser)
    if parser.parse_args().quick:
        parser.set_defaults(**QUICK_DEFAULTS)
    options = parser.parse_args()
    if min(options.rounds, options.jobs, len(options.links)) < 1:
        parser.error("--rounds, --jobs and the number of --links must each be at least 1")
    if options.baseline:
        options.baseline = options.baseline.resolve()
        if not (options.baseline / "bin/outboard").exists():
            parser.error(f"--baseline {options.baseline} is not a dist directory: bin/outboard is missing")
    for requested, known in (
        (options.parts, list(PARTS)),
        (options.links + options.whole_links, list(harness.LINKS)),
        (options.stats, [name for name in list_available_rows(options) if name != "cudasw"]),
    ):
        if unknown := set(requested) - set(known):
            parser.error(f"unknown: {', '.join(unknown)}; choose from {', '.join(known)}")
    return options


def list_available_rows(options: argparse.Namespace) -> list[str]:
    directories = {"lammps": options.lammps, "cudasw": options.cudasw}
    return [name for name, row in ROWS.items() if directories.get(row.program, True)]


def main() -> int:
    options = parse_options()
    available = list_available_rows(options)
    groups = {"suite": [name for name in available if ROWS[name].in_suite]}
    for name in available:
        groups.setdefault(ROWS[name].program, []).append(name)
    names = harness.select_names(options.only or list(groups), groups)
    if options.build:
        harness.build_programs("micro", "patterns", "host_memory")
    recorder = samples.Recorder(options.samples, machine=describe_machine(), leases=options.leases, brief=options.brief)
    with tempfile.TemporaryDirectory() as jax_cache:
        runner = Runner(options, recorder, names, Path(jax_cache))
        for part in options.parts:
            PARTS[part](runner)
            runner.log(f"{part}: done")
        if options.stats:
            call_counts.print_stats(runner, options.stats)
    if not options.quiet:
        print(tables.render_all(samples.load_samples([options.samples])))
    return int(runner.has_failed)


if __name__ == "__main__":
    sys.exit(main())
