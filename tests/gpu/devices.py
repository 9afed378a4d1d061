"""Checks one job on several leased devices, with two servers that share this machine's GPU."""

import json
import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from harness import NATIVE, PROGRAMS, Cluster, build_programs, create_argument_parser, select_names, start_cluster
from process import Failure
from report import Report

TORCH = Path(__file__).with_name("torch_devices.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
TWO_SHARES = ["--gpus", "2", "--gpu-memory", "4GiB", "--wait"]
TIMEOUT_SECONDS = 100


def check_cases(cluster: Cluster, link: str) -> str:
    names = cluster.spawn(f"list.{link}", [PROGRAMS / "devices", "--list"]).finish(TIMEOUT_SECONDS)
    failures = []
    for name in names:
        try:
            cluster.start(name, link, [PROGRAMS / "devices", name], options=TWO_SHARES).finish(20)
        except Failure as failure:
            failures.append(f"{name}: {failure}")
    if failures:
        raise Failure("\n      ".join(failures))
    return f"{len(names)} cases"


def check_copies(cluster: Cluster, link: str) -> str:
    return cluster.start("copies", link, [sys.executable, TORCH, "copies"], options=TWO_SHARES).finish(TIMEOUT_SECONDS)[
        -1
    ]


def check_ddp(cluster: Cluster, link: str, *, pack: bool, backend: str = "nccl") -> str:
    name, mode = f"ddp-{backend}-{link}-{pack}", link if backend == "nccl" else NATIVE
    reference = cluster.start(f"{name}-reference", NATIVE, [sys.executable, TORCH, "reference"])
    ranks = cluster.start(name, mode, [*TORCHRUN, TORCH, backend], options=TWO_SHARES + ["--pack"] * pack)
    actual, expected = (
        json.loads(next(line for line in process.finish(TIMEOUT_SECONDS) if line.startswith("{")))
        for process in (ranks, reference)
    )
    pairs = list(zip(actual["losses"], expected["losses"], strict=True))
    if not all(math.isclose(*pair, rel_tol=1e-9) for pair in pairs):
        raise Failure(f"losses of two ranks and of one: {pairs}")
    return f"loss {pairs[0][0]:.6f} to {pairs[-1][0]:.6f}, as with one rank; {actual['ms per step']} ms per step"


CHECKS: dict[str, Callable[[Cluster, str], str]] = {
    "cases": check_cases,
    "copies": check_copies,
    "ddp-native-gloo": partial(check_ddp, pack=True, backend="gloo"),
    "ddp-one-server": partial(check_ddp, pack=True),
    "ddp-two-servers": partial(check_ddp, pack=False),
}


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--at-once", type=int, default=2, metavar="N", help="number of checks to run concurrently")
    options = parser.parse_args()
    names = select_names(options.only or ["all"], {"all": list(CHECKS)})
    build_programs("devices")
    with (
        start_cluster(options.links, options.logs, server_count=2) as cluster,
        ThreadPoolExecutor(options.at_once) as pool,
    ):
        report = Report(cluster.log_directory)
        runs = {
            f"{name} [{link}]": pool.submit(CHECKS[name], cluster, link) for name in names for link in options.links
        }
        for name, run in runs.items():
            try:
                report.add(name, run.result())
            except Failure as failure:
                report.add(name, failure)
    sys.exit(bool(report.failed))


if __name__ == "__main__":
    main()
