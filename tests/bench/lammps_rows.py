"""The rows of LAMMPS, which times itself. The argument is its bench directory."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpu"))

import applications
from process import Command
from serve import serve_requests

# The input's replication factor along each axis, and the steps per sample, which span at least two neighbour lists.
SCALES = {"lj": 2, "rhodo": 1}
STEP_COUNTS = {"lj": 40, "rhodo": 25}


def build_command(bench_directory: Path, name: str) -> Command:
    return applications.build_lammps_command(
        bench_directory, *(word for axis in "xyz" for word in ("-var", axis, str(SCALES[name])))
    )


def read_setup(bench_directory: Path, name: str) -> str:
    """Returns the input script without its final run command."""
    return (bench_directory / f"in.{name}").read_text().rpartition("\nrun")[0]


class Lammps:
    """Keeps one LAMMPS process, for the most recently requested input."""

    def __init__(self, bench_directory: Path) -> None:
        self._bench_directory, self._name = bench_directory, ""
        self._process: subprocess.Popen[str] | None = None

    def close(self) -> None:
        if self._process:
            self._process.communicate()

    def time_step(self, name: str) -> float:
        if name != self._name:
            self.close()
            unbuffered = ["stdbuf", "-oL", *build_command(self._bench_directory, name)]
            self._process = subprocess.Popen(unbuffered, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            self._name = name
            print(read_setup(self._bench_directory, name), file=self._process.stdin)
        assert self._process and self._process.stdout
        print(f"run {STEP_COUNTS[name]}", file=self._process.stdin, flush=True)
        loops = (line.split()[3] for line in self._process.stdout if line.startswith("Loop time"))
        return float(next(loops)) / STEP_COUNTS[name]


if __name__ == "__main__":
    lammps = Lammps(Path(sys.argv[1]))
    rows: dict[str, Callable[[], float]] = {f"lammps-{name}": partial(lammps.time_step, name) for name in STEP_COUNTS}
    serve_requests(rows)
    lammps.close()
