"""Third-party applications. The user builds them, and passes their directories on the command line."""

import argparse
import random
import re
import subprocess
from pathlib import Path

from process import Command, Failure

LAMMPS_INPUTS = ["lj", "eam", "rhodo"]
AMINO_ACIDS = "ARNDCQEGHILKMFPSTWYV"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lammps", type=Path, metavar="DIR", help="LAMMPS's bench directory, with lmp copied into it")
    parser.add_argument("--cudasw", type=Path, metavar="DIR", help="a built checkout of CUDASW++ 4.0")


def build_lammps_command(bench_directory: Path, *options: str) -> Command:
    return ["env", "-C", bench_directory, "./lmp", "-sf", "gpu", "-pk", "gpu", "1", "-log", "none", *options]


def extract_thermodynamics(output: str) -> str:
    """Returns the table that LAMMPS prints between a run's setup and its timing."""
    table = re.search(r"^Per MPI rank memory.*?\n(.*?)^Loop time", output, re.MULTILINE | re.DOTALL)
    if not table or "Using acceleration" not in output:
        raise Failure(f"no GPU-accelerated run in the output: {output[-400:]}")
    return re.sub(r"CPU = +\S+", "", table[1])


def is_equal_to_last_digit(native: str, remote: str) -> bool:
    """Allows each last digit to differ by 2, for sums of atomic additions, whose order also varies natively."""
    native_values, remote_values = (
        [int(digits.replace(".", "")) for digits in re.findall(r"-?[\d.]*\d", text)] for text in (native, remote)
    )
    return len(native_values) == len(remote_values) and all(
        abs(expected - actual) <= 2 for expected, actual in zip(native_values, remote_values, strict=True)
    )


def prepare_cudasw(checkout: Path, work_directory: Path, sequence_count: int) -> Command:
    """Generates a seeded database with realistic protein lengths, and returns the command that searches it."""
    generator, database = random.Random(0), work_directory / f"proteins{sequence_count}"
    residues = "".join(generator.choices(AMINO_ACIDS, k=1 << 20))
    with database.with_suffix(".fa").open("w") as fasta:
        for index in range(sequence_count):
            start, length = generator.randrange(1 << 19), min(int(generator.lognormvariate(5.6, 0.8)) + 2, 35000)
            print(f">protein{index}\n{residues[start : start + length]}", file=fasta)
    subprocess.run([checkout / "makedb", fasta.name, database], check=True, stdout=subprocess.DEVNULL)
    return [checkout / "align", "--query", checkout / "allqueries.fasta", "--db", database, "--dpx", "--verbose"]


def extract_scores(output: str) -> str:
    """Omits the sequence names, whose order among equal scores is unspecified."""
    if not (scores := re.findall(r"Score: (\d+)", output)):
        raise Failure(f"no scores in the output: {output[-400:]}")
    return " ".join(scores)
