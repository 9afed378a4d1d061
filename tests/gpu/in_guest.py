"""Runs the demo and the CUDA cases in QEMU guests, on this machine's GPU, and compares their output with native.

The guests are emulated, so this shows results and not speed. They have a shell, a C library and what the guest kit
installs. `make carry-guest` writes the bundle with QEMU and their kernel. The groups for --only are demo, cases and
verify.
"""

import itertools
import os
import shutil
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import harness
from batches import Outcome, run_check
from harness import NATIVE, PROGRAMS, Cluster
from namespaces import IVSHMEM_DEVICE_BYTES
from process import Command, Process
from report import Report

BUNDLE = harness.ROOT / "build/carry/guest/bundle.tar.xz"
GUEST_LINKS = ["tcp", "ivshmem"]
# QEMU's user network forwards this address to the host's loopback.
HOST_ADDRESS = "192.0.2.2"
KERNEL_ARGUMENTS = "console=ttyS0 loglevel=1 panic=-1 mitigations=off no_timer_check nowatchdog"
IVSHMEM_DEVICE_COUNT = 8
BOOT_TIMEOUT_SECONDS = 180
# Longer than the cases' own timeout.
PROGRAM_TIMEOUT_SECONDS = 150
ISOLATED_VARIABLE = "IN_GUEST_IS_ISOLATED"


def enter_namespaces() -> None:
    """Re-executes this script with a private network and a private /run, where the server looks for ivshmem devices."""
    if ISOLATED_VARIABLE not in os.environ:
        command = ["unshare", "--mount", "--net", sys.executable, *sys.argv]
        os.execvpe(command[0], command, os.environ | {ISOLATED_VARIABLE: "1"})
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)


class GuestFactory:
    def __init__(self, cluster: Cluster, bundle: Path) -> None:
        self._cluster, self._bundle = cluster, bundle
        root = bundle / "root"
        shutil.copy(Path(__file__).with_name("guest") / "init", root)
        (root / "programs").mkdir()
        for program in ("demo", "cases"):
            shutil.copy(PROGRAMS / program, root / "programs")
        script = "./busybox find . | ./busybox cpio -o -H newc >../initrd"
        subprocess.run(["sh", "-c", script], cwd=root, check=True, capture_output=True)
        config = cluster.config.with_name("guest.toml")
        config.write_text(cluster.config.read_text().replace("127.0.0.1", HOST_ADDRESS))
        command: Command = [cluster.outboard, "guest-kit", "guest", "--config", config, "--out", bundle]
        cluster.spawn("guest-kit", command).finish(BOOT_TIMEOUT_SECONDS)

    def boot_guest(self, name: str, link: str) -> Process:
        kernel_arguments = f"{KERNEL_ARGUMENTS} OUTBOARD_LINK={link}"
        # With one processor, QEMU would not make the guest's atomic operations on shared memory atomic.
        arguments = (
            "-M q35 -accel tcg -cpu max,la57=off -smp 2 -m 6G -nodefaults -display none -serial stdio -no-reboot"
        )
        arguments += f" -netdev user,id=net,ipv6=off,net=192.0.2.0/24,host={HOST_ADDRESS}"
        arguments += " -device virtio-net-pci,netdev=net,romfile="
        devices = Path("/run/outboard/ivshmem") / name
        devices.mkdir(parents=True)
        for index in range(IVSHMEM_DEVICE_COUNT if link == "ivshmem" else 0):
            arguments += f" -object memory-backend-file,id=m{index},mem-path={devices}/{index},share=on"
            arguments += f",size={IVSHMEM_DEVICE_BYTES} -device ivshmem-plain,memdev=m{index}"
        command = ["setpriv", "--pdeathsig", "KILL", f"{self._bundle}/qemu/run", *arguments.split()]
        command += ["-kernel", f"{self._bundle}/vmlinuz", "-initrd", f"{self._bundle}/initrd"]
        command += [
            "-append",
            kernel_arguments,
            "-drive",
            f"if=virtio,format=raw,readonly=on,file={self._bundle}/kit.img",
        ]
        guest = self._cluster.spawn(name, command)
        while "guest: ready" not in guest.read_line(BOOT_TIMEOUT_SECONDS):
            pass
        return guest


class GuestPool:
    """Runs commands in up to `guest_count` guests on one link. A guest that has hung is replaced."""

    def __init__(self, factory: GuestFactory, link: str, guest_count: int) -> None:
        self._factory, self._link = factory, link
        self._guests_by_thread: dict[int, Process] = {}
        self._boot_numbers = itertools.count()
        self.executor = ThreadPoolExecutor(guest_count)

    def _run_command(self, command: str) -> str:
        guest = self._guests_by_thread.get(threading.get_ident())
        if guest is None or not guest.is_running():
            guest = self._factory.boot_guest(f"{self._link}{next(self._boot_numbers)}", self._link)
            self._guests_by_thread[threading.get_ident()] = guest
        return guest.request(command, PROGRAM_TIMEOUT_SECONDS).strip()

    def submit_command(self, command: str) -> Future[Outcome]:
        return self.executor.submit(run_check, lambda: self._run_command(command))


def run_natively(cluster: Cluster, command: str) -> Outcome:
    program, *arguments = command.split()
    process = cluster.start(command.split()[-1], NATIVE, [PROGRAMS / program, *arguments])
    return run_check(lambda: "\n".join(process.finish(PROGRAM_TIMEOUT_SECONDS)).strip())


def compare_outputs(
    cluster: Cluster, report: Report, commands: dict[str, str], pools: dict[str, GuestPool], *, with_native: bool
) -> None:
    native_executor = ThreadPoolExecutor(2)
    try:
        runs = {
            name: ({NATIVE: native_executor.submit(run_natively, cluster, command)} if with_native else {})
            | {link: pool.submit_command(command) for link, pool in pools.items()}
            for name, command in commands.items()
        }
        for name, runs_by_mode in runs.items():
            report.add_comparison(name, {mode: run.result() for mode, run in runs_by_mode.items()})
    finally:
        for executor in (native_executor, *(pool.executor for pool in pools.values())):
            executor.shutdown(wait=False, cancel_futures=True)


def main() -> None:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--guests", type=int, default=max(1, (os.cpu_count() or 1) // 5), help="guests for each link")
    parser.add_argument("--no-build", dest="build", action="store_false", help="use build/programs as it is")
    parser.add_argument("--no-native", dest="native", action="store_false", help="rely on the programs' own checks")
    parser.set_defaults(links=GUEST_LINKS)
    options = parser.parse_args()
    if not options.links or set(options.links) - set(GUEST_LINKS):
        parser.error(f"a guest's links are {' and '.join(GUEST_LINKS)}")
    if not BUNDLE.exists() or os.geteuid() != 0:
        sys.exit(f"this needs root, and {BUNDLE} from `make carry-guest`")
    enter_namespaces()
    if options.build:
        harness.build_programs("demo", "cases")
    cases = subprocess.check_output([PROGRAMS / "cases", "--list"], text=True).split()
    groups = {"demo": ["demo"], "cases": cases, "verify": ["verify"]}
    names = harness.select_names(options.only or list(groups), groups)
    commands = {name: f"cases {name}" if name in cases else name for name in names if name != "verify"}

    with harness.start_cluster([], options.logs) as cluster, tarfile.open(BUNDLE) as archive:
        bundle = cluster.work_directory / "bundle"
        archive.extractall(bundle)
        subprocess.run([bundle / "root/busybox", "ip", "link", "set", "lo", "up"], check=True)
        cluster.start_servers(1, with_ivshmem=False)
        report = Report(cluster.log_directory)
        if "verify" in names:
            verify = cluster.spawn("verify", [cluster.outboard, "verify", "--config", cluster.config])
            report.add("verify", run_check(lambda: verify.finish(PROGRAM_TIMEOUT_SECONDS)[1]))
        factory = GuestFactory(cluster, bundle)
        pools = {link: GuestPool(factory, link, options.guests) for link in options.links}
        compare_outputs(cluster, report, commands, pools, with_native=options.native)
    print(f"{report.passed_count} passed and {len(report.failed)} failed, in a guest over {', '.join(options.links)}")
    sys.exit(bool(report.failed))


if __name__ == "__main__":
    main()
