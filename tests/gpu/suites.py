"""Runs third-party test suites natively and through Outboard. Every test that passes natively must pass remotely.

numba is Numba's CUDA tests, which need the packages filecheck and cffi. operators is PyTorch's operator database, which
needs expecttest; each operator's results must equal the native ones bit for bit, in each of three repetitions.
bindings and core are the tests of cuda.bindings and cuda.core, in the checkout that CUDA_PYTHON names.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import harness
from batches import build_module_command
from harness import NATIVE, Cluster
from process import Command

# The result of each test that ran, by name: FAILED, INTERMITTENT, or else a value that must equal the native one.
Results = dict[str, str]
FAILED, INTERMITTENT = "failed", "intermittent"
MAX_PRINTED_NAMES = 40
# For each suite, patterns of the tests that pass natively and may fail or be skipped remotely, each with the reason.
# A wrong or intermittent result is an error even for a listed test.
EXPECTED_FAILURES: dict[str, dict[str, str]] = {
    "numba": {},
    "operators": {},
    "bindings": {"test_cuda_coredump_attr": "core dumps are refused"},
    "core": {
        "test_checkpoint.py": "checkpoints are refused",
        "(?i)managed|memory_pool_resources|test_mempool_attributes_(ownership|repr)": (
            "skipped, because the device reports concurrentManagedAccess as 0"
        ),
        "test_concurrent_eviction_does_not_delete": "a race between two processes that do not use CUDA",
        "test_vmm_allocator_policy_configuration": "skipped, because the device reports no GPUDirect RDMA",
    },
}


def build_pytest_command(jobs: int, pattern: str, *arguments: str) -> Command:
    options = f"-p no:cacheprovider --continue-on-collection-errors -n {jobs} -v --tb=short --timeout 90"
    return build_module_command("pytest", *options.split(), "-k", pattern, *arguments)


def build_numba_commands(jobs: int, pattern: str) -> list[Command]:
    options = "-p frameworks.numba_fixtures --import-mode=importlib --pyargs numba.cuda.tests"
    return [build_pytest_command(jobs, pattern, *options.split())]


def build_cuda_python_commands(package: str, jobs: int, pattern: str) -> list[Command]:
    """The tests in `nvml` and `system` change the GPU's settings, and `cython` needs a build."""
    tests = Path(os.environ["CUDA_PYTHON"]) / package / "tests"
    ignored = [f"--ignore={tests / name}" for name in ("nvml", "system", "cython")]
    return [build_pytest_command(jobs, pattern, *ignored, str(tests))]


def parse_pytest_results(output: str) -> Results:
    """A test passes only if pytest reports no other status for it or for one of its subtests."""
    results: Results = {}
    for status, name in re.findall(r"^\[gw\d+\] \[ *\d+%\] (\w+)\S* .*?(\w+\.py::\S+)", output, re.MULTILINE):
        if not status.startswith(("SUBPASS", "SUBSKIP")):
            results[name] = status if status == results.get(name, status) == "PASSED" else FAILED
    return results


def build_operator_commands(jobs: int, pattern: str) -> list[Command]:
    return [build_module_command("frameworks.torch_operators", str(shard), str(jobs), pattern) for shard in range(jobs)]


def parse_operator_results(output: str) -> Results:
    return dict(re.findall(r"^result (\S+) (\w+)$", output, re.MULTILINE))


SUITES: dict[str, tuple[Callable[[int, str], list[Command]], Callable[[str], Results]]] = {
    "numba": (build_numba_commands, parse_pytest_results),
    "bindings": (partial(build_cuda_python_commands, "cuda_bindings"), parse_pytest_results),
    "core": (partial(build_cuda_python_commands, "cuda_core"), parse_pytest_results),
    "operators": (build_operator_commands, parse_operator_results),
}


def capture_output(cluster: Cluster, name: str, mode: str, command: Command, timeout: float) -> str:
    """Returns everything that `command` printed before it exited or was interrupted after `timeout` seconds."""
    process = cluster.start(
        name, mode, ["timeout", "-s", "INT", "-k", "8", str(timeout), "sh", "-c", '"$@" >&2', "sh", *command]
    )
    process.wait(timeout + 10)
    return process.read_stderr()


def compare_results(title: str, native: Results, remote: Results, expected_failures: Mapping[str, str]) -> bool:
    """Prints the differences. Returns whether some test passed natively and every difference is an expected failure."""
    passed = {name: result for name, result in native.items() if result not in (FAILED, INTERMITTENT)}
    differing = sorted(name for name, result in passed.items() if remote.get(name) != result)
    print(f"{title}: {len(passed) - len(differing)} of the {len(passed)} that pass natively ({len(native)} ran)")
    errors: dict[str, list[str]] = {}
    for name in differing:
        result = remote.get(name)
        reasons = [reason for pattern, reason in expected_failures.items() if re.search(pattern, name)]
        if result == FAILED and reasons:
            print(f"    expected failure {name}: {reasons[0]}")
        else:
            categories = {None: "did not run", FAILED: "failed", INTERMITTENT: "WRONG RESULT (intermittent)"}
            errors.setdefault(categories.get(result, "WRONG RESULT"), []).append(name)
    for category, names in errors.items():
        print(f"    {len(names)} {category}: {' '.join(names[:MAX_PRINTED_NAMES])}")
    return bool(passed) and not errors


def main() -> int:
    parser = harness.create_argument_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=5, help="number of processes for each suite in each mode")
    parser.add_argument("--seconds", type=float, default=540, help="timeout; a test that did not run remotely fails")
    parser.add_argument("-k", dest="pattern", default="", help="run only the tests whose names match")
    options = parser.parse_args()
    suites = harness.select_names(options.only or list(SUITES), {"all": list(SUITES)})

    with harness.start_cluster(options.links, options.logs) as cluster, ThreadPoolExecutor(256) as pool:
        runs = {
            (suite, mode): [
                pool.submit(capture_output, cluster, f"{suite}{index}", mode, command, options.seconds)
                for index, command in enumerate(SUITES[suite][0](options.jobs, options.pattern))
            ]
            for suite in suites
            for mode in (NATIVE, *options.links)
        }
        results = {key: SUITES[key[0]][1]("".join(run.result() for run in shards)) for key, shards in runs.items()}
    outcomes = [
        compare_results(f"{suite} [{link}]", results[suite, NATIVE], results[suite, link], EXPECTED_FAILURES[suite])
        for suite in suites
        for link in options.links
    ]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
