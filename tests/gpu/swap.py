"""Checks swap and priorities on a real GPU: correctness, wake-up times, overhead and latency.

It needs exclusive use of a GPU with 70 GiB of memory, and 80 GiB of host memory.
"""

import functools
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import harness
from batches import build_module_command, run_check
from harness import NATIVE, PROGRAMS, Cluster
from process import Failure, Process
from report import Report, describe_differences
from sharing import SUCCESS, request_concurrently, require

TIMEOUT_SECONDS = 60
SUSPENSION_COUNT = 100
# PYTORCH_CUDA_ALLOC_CONF of each training run. The first also shares a tensor with a second process.
ALLOCATORS = {"shared": "", "expandable": "expandable_segments:True", "async": "backend:cudaMallocAsync"}
MEMORY_CASE_WORDS = ["virtual", "pool", "ipc", "reset", "capture", "pointer", "memory", "alloc", "context", "pitch"]
# The GiB of each served model, the MiB of its share, and the MiB that all shares are given.
MODELS = [(16, 17_920), (16, 17_920), (7, 8448), (7, 8448), (7, 8448), (7, 8448)]
SHARED_MIB = 23_168
PROMPT_COUNT = 4
OVERHEAD_ROUND_COUNT = 30


def send_request(program: Process, request: str) -> str:
    return program.request(request, TIMEOUT_SECONDS)


class SwapChecks:
    def __init__(self, cluster: Cluster, link: str, report: Report, seconds: float) -> None:
        self._cluster, self._link, self._report, self._seconds = cluster, link, report, seconds
        self._holders: list[str] = []
        self._programs: list[Process] = []

    def run_gpu_command(self, *arguments: str) -> str:
        command = [str(self._cluster.outboard), "gpu", *arguments, "--config", str(self._cluster.config)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        require(result.returncode == 0, f"{' '.join(arguments)}: {result.stderr}")
        return result.stdout

    def read_lease(self, holder: str) -> Any:
        return next(row for row in json.loads(self.run_gpu_command("leases", "--json")) if row["holder"] == holder)

    def create_lease(self, holder: str, mebibytes: int, *options: str) -> None:
        self.run_gpu_command("lease", holder, "--gpu-memory", f"{mebibytes}MiB", *options)
        self._holders.append(holder)

    def start(self, name: str, holder: str | None, command: Sequence[Any]) -> Process:
        """Starts `command` under the lease of `holder`, or natively."""
        options = ["--lease", holder] if holder else []
        program = self._cluster.start(name, self._link if holder else NATIVE, command, options=options)
        self._programs.append(program)
        return program

    def start_tenant(self, holder: str | None) -> Process:
        return self.start(holder or "model", holder, [*build_module_command("swap_tenant"), str(self._seconds)])

    def release_all(self) -> None:
        while self._programs:
            self._programs.pop().kill()
        while self._holders:
            self.run_gpu_command("release", self._holders.pop())

    def add_check(self, name: str, check: Callable[[], str]) -> None:
        self._report.add(f"{name} [{self._link}]", run_check(check))

    def check_case(self, program: str, case: str) -> str:
        """Returns how the case fails under a swappable lease, or differs from an ordinary one of the same size."""
        holders = ["cases", "reference"] if program == "hardware" else ["cases"]
        try:
            processes = [self.start(f"{holder}.{case}", holder, [PROGRAMS / program, case]) for holder in holders]
            outputs = ["\n".join(process.finish(TIMEOUT_SECONDS / 2)) for process in processes]
            require("UNEXPECTED" not in outputs[0], "a call has failed")
            if outputs[0] != outputs[-1]:
                raise describe_differences(outputs[-1], outputs[0])
        except Failure as failure:
            return f"{case}: {failure}"
        return ""

    def check_cases(self) -> str:
        harness.build_programs("cases", "hardware")
        self.create_lease("cases", 12_000, "--swappable")
        self.create_lease("reference", 12_000)
        cases = [
            (program, case)
            for program in ("cases", "hardware")
            for case in subprocess.check_output([PROGRAMS / program, "--list"], text=True).split()
            if any(word in case for word in MEMORY_CASE_WORDS)
        ]
        with ThreadPoolExecutor(5) as pool:
            failures = [text for text in pool.map(lambda pair: self.check_case(*pair), cases) if text]
        return require(not failures, "\n".join([f"{len(cases) - len(failures)} of {len(cases)} pass", *failures]))

    def check_kinds(self) -> str:
        harness.build_programs("tenant")
        self.create_lease("kinds", 4096, "--swappable")
        program = self.start("kinds", "kinds", [PROGRAMS / "tenant"])
        for method in ("plain", "pitched", "async", "pool", "physical", "array", "graph"):
            require(send_request(program, f"take {method} 64") == SUCCESS, method)
        described, native = (
            send_request(tenant, "describe") for tenant in (program, self.start("kinds", None, [PROGRAMS / "tenant"]))
        )
        self.add_check("kinds.pointers", lambda: require(described == native, f"{described}\n{native}"))
        for round_number in range(1, 6):
            require(send_request(program, "advance") == str(round_number), "wrong round")
            self.run_gpu_command("suspend", "kinds")
            swapped = self.read_lease("kinds")["swap"]["swapped"]
            self.run_gpu_command("resume", "kinds")
        return require(send_request(program, "give-back") == SUCCESS, f"{swapped >> 20} MiB swapped")

    def check_training(self, name: str) -> str:
        self.create_lease(name, 6144, "--swappable")
        step_count_file = self._cluster.work_directory / f"{name}-{self._link}.steps"
        environment = ["env", f"PYTORCH_CUDA_ALLOC_CONF={ALLOCATORS[name]}"] if ALLOCATORS[name] else []
        command = [*environment, *build_module_command("swap_tenant"), "0", step_count_file]
        remote, native = self.start(name, name, command), self.start(name, None, command)
        request_concurrently([(remote, "prepare-training"), (native, "prepare-training")], TIMEOUT_SECONDS)
        rng, sizes = random.Random(name), []
        with ThreadPoolExecutor(1) as pool:
            training = pool.submit(remote.request, "train", 2 * TIMEOUT_SECONDS)
            try:
                for _ in range(SUSPENSION_COUNT):
                    time.sleep(rng.uniform(0, 0.04))
                    self.run_gpu_command("suspend", name)
                    sizes.append(self.read_lease(name)["swap"]["swapped"] >> 20)
                    self.run_gpu_command("resume", name)
            finally:
                step_count_file.write_text("0")
            result = training.result()
        step_count_file.write_text(result.split()[0])
        details = f"{result.split()[0]} steps; {min(sizes)} to {max(sizes)} MiB swapped"
        return require(result == send_request(native, "train") and min(sizes) > 0, details)

    def check_correctness(self, names: Sequence[str]) -> None:
        checks: dict[str, Callable[[], str]] = {"cases": self.check_cases, "kinds": self.check_kinds}
        checks |= {name: functools.partial(self.check_training, name) for name in ALLOCATORS}
        if "cases" in names and "kinds" in names:
            harness.build_programs("objects/kernels.o")
        with ThreadPoolExecutor(len(checks)) as pool:
            list(pool.map(lambda name: self.add_check(name, checks[name]), (name for name in names if name in checks)))

    def check_servers(self) -> str:
        total_mib = json.loads(self.run_gpu_command("list", "--json"))[0]["memory"] >> 20
        self.create_lease("filler", total_mib - SHARED_MIB)
        for index, (_, share_mib) in enumerate(MODELS):
            self.create_lease(f"server{index}", share_mib, "--swappable")
        servers, native = [self.start_tenant(f"server{index}") for index in range(len(MODELS))], self.start_tenant(None)
        filler = self.start_tenant("filler")
        requests = [f"answer {size} {prompt}" for size in dict(MODELS) for prompt in range(PROMPT_COUNT)]
        expected, rng = {request: send_request(native, request) for request in requests}, random.Random(1)
        require(len(set(expected.values())) == len(expected), "the native answers are not distinct")
        native.kill()

        def time_call(index: int) -> float:
            request, start = f"answer {MODELS[index][0]} {rng.randrange(PROMPT_COUNT)}", time.perf_counter()
            require(send_request(servers[index], request) == expected[request], f"wrong {request}")
            return time.perf_counter() - start

        def check_wake_time(has_free_memory: bool, limit: float) -> str:
            times = []
            for first, second in [(0, 1), (1, 0)] * 2:
                time_call(first)
                time.sleep(0.3)
                if has_free_memory:
                    self.run_gpu_command("suspend", f"server{first}")
                swapped = self.read_lease(f"server{second}")["swap"]["swapped"]
                times.append(time_call(second))
                require(swapped >= 16 << 30, f"only {swapped} bytes were swapped")
                if has_free_memory:
                    self.run_gpu_command("resume", f"server{first}")
            return require(max(times) < limit, f"{', '.join(f'{seconds:.3f}' for seconds in times)} s")

        def check_cleared() -> str:
            count = int(send_request(filler, "count-nonzero"))
            return require(count == 0, f"{count} bytes of another tenant's new memory are not 0")

        load_times = [time_call(index) for index in range(len(MODELS))]
        call_times = [time_call(rng.randrange(len(MODELS))) for _ in range(20)]
        self.add_check("servers.wake-with-eviction", lambda: check_wake_time(False, 0.8))
        self.add_check("servers.wake-with-free-memory", lambda: check_wake_time(True, 0.5))
        self.add_check("servers.cleared", check_cleared)
        print(self.run_gpu_command("leases"))
        ratio = sum(share_mib for _, share_mib in MODELS) / SHARED_MIB
        times = f"loads took {sum(load_times):.1f} s, calls up to {max(call_times):.2f} s"
        return f"shares total {ratio:.2f} times the memory; {times}"

    def check_overhead(self, ordinary: Process, swappable: Process) -> str:
        ratios = []
        for index in range(OVERHEAD_ROUND_COUNT):
            order = [ordinary, swappable][:: 1 if index % 2 else -1]
            times = {program: float(send_request(program, "training-round")) for program in order}
            ratios.append(times[swappable] / times[ordinary])
        overhead, margin = statistics.median(ratios) - 1, 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
        before, after = (1e6 * float(send_request(program, "new-allocation")) for program in (ordinary, swappable))
        details = f"allocating and freeing 20 MiB of new memory takes {after:.0f} µs against {before:.0f}"
        return require(overhead < 0.01, f"a swappable lease adds {overhead:.1%} ± {margin:.1%}; {details}")

    def check_priority(self, trainer: Process, server: Process, is_prioritized: bool) -> str:
        send_request(server, "prepare-inference")
        alone, rate = send_request(server, "latency"), float(send_request(trainer, "training-rate"))
        shared, shared_rate = request_concurrently([(server, "latency"), (trainer, "training-rate")])
        (median, tail), (shared_median, shared_tail) = (
            [1000 * float(word) for word in text.split()] for text in (alone, shared)
        )
        details = (
            f"median {median:.2f} -> {shared_median:.2f} ms, 99th percentile {tail:.2f} -> {shared_tail:.2f} ms "
            f"({shared_tail / tail - 1:+.0%}); training keeps {float(shared_rate) / rate:.0%}"
        )
        return require(not is_prioritized or (shared_tail < 1.07 * tail and float(shared_rate) > 0.55 * rate), details)

    def check_speed(self, names: Sequence[str]) -> str:
        options = {"ordinary": [], "swappable": ["--swappable"], "equal": [], "urgent": ["--priority", "1"]}
        for holder, lease_options in options.items():
            self.create_lease(holder, 14_000, *lease_options)
        trainer, swappable, equal = map(self.start_tenant, ["ordinary", "swappable", "equal"])
        request_concurrently([(trainer, "training-round"), (swappable, "training-round")], TIMEOUT_SECONDS)
        if "overhead" in names:
            self.add_check("overhead", lambda: self.check_overhead(trainer, swappable))
        swappable.kill()
        if "priority" in names:
            self.add_check("priority.none", lambda: self.check_priority(trainer, equal, False))
            equal.kill()
            self.add_check("priority.higher", lambda: self.check_priority(trainer, self.start_tenant("urgent"), True))
        return ""


def main() -> int:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="the duration of each latency measurement")
    parser.set_defaults(links=["shm"])
    options = parser.parse_args()
    groups = {"correctness": ["cases", "kinds", *ALLOCATORS], "speed": ["servers", "overhead", "priority"]}
    names = harness.select_names(options.only or list(groups), groups)
    with harness.start_cluster(options.links, options.logs) as cluster:
        report = Report(cluster.log_directory)
        cluster.config.write_text(cluster.config.read_text().replace("\ngpu_port", '\ngpu_swap = "80GiB"\ngpu_port'))
        for link in options.links:
            checks = SwapChecks(cluster, link, report, options.seconds)
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while '"swappable"' not in checks.run_gpu_command("list", "--json"):
                require(time.monotonic() < deadline, "the server has not applied gpu_swap")
                time.sleep(0.1)
            checks.check_correctness(names)
            checks.release_all()
            if "servers" in names:
                checks.add_check("servers", checks.check_servers)
                checks.release_all()
            if "overhead" in names or "priority" in names:
                checks.add_check("speed", functools.partial(checks.check_speed, names))
                checks.release_all()
    print(f"{report.passed_count} passed, {len(report.failed)} failed")
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
