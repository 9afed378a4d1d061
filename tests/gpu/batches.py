"""Runs checks and captures their failures. A batch is several checks that share one process, which is slow to start."""

import functools
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from harness import NATIVE, Cluster
from process import Command, Failure, Process

EXIT_TIMEOUT_SECONDS = 20

Outcome = str | Failure


def run_check(check: Callable[[], str]) -> Outcome:
    try:
        return check()
    except Failure as failure:
        return failure
    except OSError as error:
        return Failure(str(error))


def collect_output(process: Process, *, expects_stats: bool, timeout: float = EXIT_TIMEOUT_SECONDS) -> str:
    """Requires exit status 0. With `expects_stats`, the client's statistics must also show no failed posted call."""
    output = "\n".join(process.finish(timeout))
    counts = re.findall(r"posted calls that failed: (\d+)", process.read_stderr())
    if expects_stats and set(counts) != {"0"}:
        raise process.create_failure(f"posted calls that failed: {', '.join(counts) or 'not reported'}")
    return output


def build_module_command(module: str, *arguments: str) -> Command:
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])])
    return ["env", f"PYTHONPATH={path}", sys.executable, "-m", module, *arguments]


@dataclass(frozen=True)
class Batch:
    """A program that responds to `Process.request`."""

    name: str
    command: Command
    # The request to send, by check name.
    requests: dict[str, str]
    timeout: float
    # Added to the timeout of a process's first check.
    startup_timeout: float

    def select_checks(self, names: list[str]) -> "Batch":
        return replace(self, requests={name: request for name, request in self.requests.items() if name in names})

    def run(self, cluster: Cluster, mode: str) -> dict[str, Outcome]:
        """A failure may leave the process unusable, so the next check starts a new one."""
        outcomes: dict[str, Outcome] = {}
        process = None
        for name, request in self.requests.items():
            timeout = self.timeout + (0 if process else self.startup_timeout)
            process = process or cluster.start(name, mode, self.command, stats=True)
            outcomes[name] = run_check(functools.partial(process.request, request, timeout))
            if isinstance(outcomes[name], Failure):
                process.kill()
                process = None
        if process:
            check_exit = functools.partial(collect_output, process, expects_stats=mode != NATIVE)
            outcomes[f"{self.name}-exit"] = run_check(check_exit)
        return outcomes
