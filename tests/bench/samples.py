"""The sample file. Each round is appended immediately as one line of JSON, so an interrupted run loses nothing.

A run starts with a header line. A later run's row replaces an earlier run's, so files merge by concatenation.
"""

import json
import sys
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

VERSION = 1

# The sample of each mode in one round, or `None` if the mode failed.
Round = Mapping[str, float | None]


class Recorder:
    def __init__(self, path: Path, *, machine: str, leases: bool, brief: bool) -> None:
        self._path, self._lock = path, threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        self._append({"version": VERSION, "machine": machine, "leases": leases, "brief": brief})

    def _append(self, record: object) -> None:
        with self._lock, self._path.open("a") as file:
            print(json.dumps(record), file=file)

    def add(self, part: str, row: str, values: Round) -> None:
        rounded = {mode: value if value is None else float(f"{value:.6g}") for mode, value in values.items()}
        self._append({"part": part, "row": row, "figures": rounded})


@dataclass
class Samples:
    rounds: dict[tuple[str, str], list[Round]] = field(default_factory=dict)
    # The header of each run.
    runs: list[dict[str, object]] = field(default_factory=list)

    def get_rounds(self, part: str, row: str) -> list[Round]:
        return self.rounds.get((part, row), [])


def get_values(rounds: list[Round], mode: str) -> list[float]:
    """Returns the samples of `mode`, or an empty list if it failed in any round."""
    values = [round_values[mode] for round_values in rounds if mode in round_values]
    return [] if None in values else [value for value in values if value is not None]


def compute_ratios(rounds: list[Round], mode: str, base_mode: str) -> list[float]:
    """Returns the sample of `mode` divided by that of `base_mode`, for each round that has both."""
    paired = [round_values for round_values in rounds if mode in round_values and base_mode in round_values]
    return [value / base for value, base in zip(get_values(paired, mode), get_values(paired, base_mode), strict=False)]


def load_samples(paths: Iterable[Path]) -> Samples:
    samples, keys_in_run = Samples(), set[tuple[str, str]]()
    for path in paths:
        for line in path.read_text().splitlines():
            record = json.loads(line)
            if "version" in record:
                if record["version"] != VERSION:
                    sys.exit(f"{path} has format version {record['version']}, expected {VERSION}")
                samples.runs.append(record)
                keys_in_run.clear()
                continue
            key = record["part"], record["row"]
            if key not in keys_in_run:
                keys_in_run.add(key)
                samples.rounds[key] = []
            samples.rounds[key].append(record["figures"])
    return samples
