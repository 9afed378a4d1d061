"""Prints one line for each check, and the differences from the native output for each check that fails."""

import difflib
import operator
from collections.abc import Callable
from pathlib import Path

from batches import Outcome
from harness import NATIVE
from process import EXCERPT_PREFIX, EXCERPT_WIDTH, Failure

# Later failures get one line each, to keep the report short. failures.txt in the log directory has them all in full.
MAX_DETAILED_FAILURES = 8
MAX_DIFF_LINES = 12
MAX_PRINTED_OUTPUT_LENGTH = 60


def describe_differences(native: str, remote: str) -> Failure:
    changes = list(difflib.unified_diff(native.splitlines(), remote.splitlines(), n=0))[2:]
    lines = [line[:EXCERPT_WIDTH] for line in changes if not line.startswith("@@")]
    return Failure(EXCERPT_PREFIX.join([f"{len(lines)} lines differ (- native, + remote)", *lines[:MAX_DIFF_LINES]]))


class Report:
    def __init__(self, log_directory: Path) -> None:
        self.passed_count = 0
        self.failed: list[str] = []
        self._log_directory = log_directory

    def add(self, name: str, outcome: Outcome) -> None:
        if isinstance(outcome, Failure):
            self.failed.append(name)
            reason = str(outcome) if len(self.failed) <= MAX_DETAILED_FAILURES else str(outcome).partition("\n")[0]
            print(f"FAIL  {name}: {reason}", flush=True)
            with (self._log_directory / "failures.txt").open("a") as log:
                print(f"{name}: {outcome}", file=log)
        else:
            self.passed_count += 1
            print(f"ok    {name}  {outcome}".rstrip(), flush=True)

    def add_comparison(
        self, name: str, outcomes: dict[str, Outcome], is_equal: Callable[[str, str], bool] = operator.eq
    ) -> None:
        """Compares each mode's outcome with the native one. Modes that fail in the same way are reported together."""
        native = outcomes.get(NATIVE)
        modes_by_reason: dict[str, list[str]] = {}
        for mode, outcome in outcomes.items():
            if isinstance(native, str) and isinstance(outcome, str) and not is_equal(native, outcome):
                outcome = describe_differences(native, outcome)
            if isinstance(outcome, Failure):
                modes_by_reason.setdefault(str(outcome), []).append(mode)
        for reason, modes in modes_by_reason.items():
            self.add(f"{name} [{', '.join(modes)}]", Failure(reason))
        if not modes_by_reason:
            output = native if isinstance(native, str) else ""
            is_printed = len(output) <= MAX_PRINTED_OUTPUT_LENGTH and "\n" not in output and not output.endswith(": ok")
            self.add(name, output if is_printed else "")
