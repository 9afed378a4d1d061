"""Runs a command natively, or through a local gpu-serverd with the GPU's device files hidden from the command."""

import argparse
import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

from namespaces import MockIvshmem, hide_gpu_devices
from process import Command, Failure, Process

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = ROOT / "build/programs"
DIST = ROOT / "dist"
# A mode is NATIVE, a link, or a link followed by NO_USERFAULTFD.
NATIVE = "native"
LINKS = ("shm", "tcp", "ivshmem", "rdma")
NO_USERFAULTFD = "+no-userfaultfd"
# The rdma link runs on the modelled fabric, a mock libibverbs. docs/development/testing.md lists its variables.
FABRIC = ROOT / "build/fabric"
START_TIMEOUT_SECONDS = 30
# The server keeps a spare worker with a context ready, and replaces it about a second after a client takes it.
SPARE_WORKER_SECONDS = 1.8
# Every other inherited OUTBOARD_* variable is removed, since it could select another cluster.
INHERITED_VARIABLES = ("OUTBOARD_LOG", "OUTBOARD_USERFAULTFD")


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def split_commas(text: str) -> list[str]:
    return [item for item in text.split(",") if item]


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("--only", type=split_commas, metavar="NAMES", help="comma-separated names or groups")
    add("--links", type=split_commas, default=["shm", "tcp"], help=f"any of {','.join(LINKS)}; default: shm,tcp")
    add("--logs", type=Path, metavar="DIR", help="directory in which to keep every process's output")
    return parser


def select_names(requested: Sequence[str], groups: dict[str, list[str]]) -> list[str]:
    """Returns the names that `requested` lists, directly or by group."""
    names = list(dict.fromkeys(name for members in groups.values() for name in members))
    if unknown := [name for name in requested if name not in names and name not in groups]:
        sys.exit(f"unknown: {', '.join(unknown)}\ngroups: {', '.join(groups)}\nnames: {', '.join(names)}")
    return [name for name in names if name in requested or any(name in groups.get(group, ()) for group in requested)]


def build_programs(*programs: str) -> None:
    targets = [f"build/programs/{program}" for program in programs]
    make = ["make", "-s", f"-j{os.cpu_count()}", "-f", "tests/programs/programs.mk", *targets]
    if subprocess.run(make, cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(f"cannot build {', '.join(programs)}; check that nvcc is on the PATH")


class Cluster:
    """Servers and the processes that run against them. Closing `stack` kills them all."""

    def __init__(self, work_directory: Path, log_directory: Path, dist: Path, stack: contextlib.ExitStack) -> None:
        self.work_directory, self.log_directory = work_directory, log_directory
        self.outboard, self._gpu_serverd = dist / "bin/outboard", dist / "bin/gpu-serverd"
        self.config = work_directory / "cluster/cluster.toml"
        self.server: Process | None = None
        self._stack = stack
        self._ivshmem: MockIvshmem | None = None

    def start_servers(self, count: int, *, with_ivshmem: bool) -> None:
        """Starts `count` servers, each of which serves this machine's GPUs. `server` is the first."""
        if not self.outboard.exists():
            raise Failure(f"{self.outboard} is missing; run `make dist`")
        if with_ivshmem:
            self._ivshmem = MockIvshmem(self.work_directory / "run")
        self.spawn("init", [self.outboard, "init", self.config.parent]).finish(START_TIMEOUT_SECONDS)
        text = re.sub(r"gpu_port = \d+", f"gpu_port = {find_free_port()}", self.config.read_text())
        first, others = tomllib.loads(text)["node"][0]["name"], [f"server{index}" for index in range(1, count)]
        for name in others:
            ports = f"gpu_port = {find_free_port()}\ncontrol_port = {find_free_port()}"
            text += f'[[node]]\nname = "{name}"\nrole = "gpu-server"\naddress = "127.0.0.1"\n{ports}\n'
        self.config.write_text(text)
        for name in others:
            self.spawn("key", [self.outboard, "key", "node", name, "--config", self.config]).finish(5)
            self._start_server(name, f"gpu-serverd-{name}")
        self.server = self._start_server(first, "gpu-serverd")

    def _start_server(self, node: str, log_name: str) -> Process:
        # The parent-death signal stops the server even if this script gets SIGKILL.
        command: Command = [
            "setpriv",
            "--pdeathsig",
            "TERM",
            self._gpu_serverd,
            "--config",
            self.config,
            "--node",
            node,
        ]
        server = self.spawn(log_name, self._ivshmem.wrap(command) if self._ivshmem else command)
        self._stack.callback(server.kill, grace_seconds=3)
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while "listening" not in server.read_stderr():
            if not server.is_running() or time.monotonic() > deadline:
                raise server.create_failure("gpu-serverd did not start")
            time.sleep(0.02)
        return server

    def spawn(self, name: str, command: Command) -> Process:
        return self._stack.enter_context(Process(command, self.log_directory / f"{name}.log"))

    def start(
        self, name: str, mode: str, command: Command, *, stats: bool = False, options: Sequence[str] = ()
    ) -> Process:
        """Starts `command` in `mode`. `options` are further options of `outboard run`."""
        if mode != NATIVE:
            link = mode.removesuffix(NO_USERFAULTFD)
            if link != mode:
                command = ["env", "OUTBOARD_USERFAULTFD=0", *command]
            options = ["--link", link, *(["--stats"] if stats else []), *options]
            command = hide_gpu_devices([self.outboard, "run", "--config", self.config, *options, "--", *command])
            if link == "ivshmem" and self._ivshmem:
                command = self._ivshmem.wrap(command)
        return self.spawn(f"{name}.{mode}", command)


def _prepare_environment(links: Sequence[str]) -> None:
    for name in [name for name in os.environ if name.startswith("OUTBOARD_") and name not in INHERITED_VARIABLES]:
        del os.environ[name]
    # Idle OpenMP threads spin, which would take cores from the other modes. Nothing may be downloaded.
    os.environ.update(OMP_NUM_THREADS="4", OMP_WAIT_POLICY="passive", HF_HUB_OFFLINE="1")
    if "rdma" in links:
        library_path = [entry for entry in os.getenv("LD_LIBRARY_PATH", "").split(os.pathsep) if entry]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(dict.fromkeys([str(FABRIC), *library_path]))
        os.environ.setdefault("FABRIC_ROUND_TRIP_US", "3")
        os.environ.setdefault("FABRIC_GB_PER_S", "25")


@contextlib.contextmanager
def start_cluster(
    links: Sequence[str], log_directory: Path | None, server_count: int = 1, dist: Path = DIST
) -> Iterator[Cluster]:
    """Yields a cluster that runs the product in `dist`. It has no server if `links` is empty."""
    if unknown := set(links) - set(LINKS):
        sys.exit(f"unknown link {', '.join(unknown)}; choose from {', '.join(LINKS)}")
    _prepare_environment(links)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with contextlib.ExitStack() as stack:
        work_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="outboard-")))
        log_directory = log_directory or work_directory / "logs"
        log_directory.mkdir(parents=True, exist_ok=True)
        cluster = Cluster(work_directory, log_directory, dist, stack)
        try:
            if links:
                cluster.start_servers(server_count, with_ivshmem="ivshmem" in links)
        except Failure as failure:
            sys.exit(str(failure))
        yield cluster
