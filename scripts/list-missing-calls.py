#!/usr/bin/env python3
"""Lists what a newer CUDA release adds: `make missing-calls` passes the old and the new include directory.

Functions need an entry in lib/calls/src/table. Structure fields and enumerators need a look wherever the client reads
them: a new pointer, location type or value size has to be translated, and a new capability may have to read as 0.
"""

import re
import subprocess
import sys
from pathlib import Path

TABLE = Path(__file__).resolve().parents[1] / "lib/calls/src/table"


def preprocess_header(include_directory: Path) -> str:
    command = ["cc", "-E", "-P", "-D__CUDA_API_VERSION_INTERNAL", "-xc", str(include_directory / "cuda.h")]
    return " ".join(subprocess.check_output(command, text=True).split())


def list_members(header: str) -> set[str]:
    """Returns each field and enumerator, after the name of its type."""
    members = set()
    for definition in re.split(r"\btypedef (?=struct|union|enum)", header):
        if match := re.match(r"\w+ (\w+) ?\{(.*)\} ?\w+;", definition.partition("CUresult cu")[0]):
            members |= {f"{match[1]}: {member.strip()}" for member in re.split("[;,{}]", match[2]) if member.strip()}
    return members


def main() -> int:
    old_directory, new_directory = map(Path, sys.argv[1:])
    old_header, new_header = preprocess_header(old_directory), preprocess_header(new_directory)
    known_symbols = {name for path in TABLE.glob("*.rs") for name in re.findall(r"(cu\w+) @", path.read_text())}
    typedefs = (new_directory / "cudaTypedefs.h").read_text()
    declarations = re.findall(r"CUresult (cu\w+) ?(\(.*?\));", new_header)
    missing = {name: parameters for name, parameters in declarations if name not in known_symbols}
    for name, parameters in sorted(missing.items()):
        version = max(map(int, re.findall(rf"PFN_{name.partition('_')[0]}_v(\d+)", typedefs)), default=0)
        print(f"{name} @{version} {parameters}")
    added_members = sorted(list_members(new_header) - list_members(old_header))
    print(
        *added_members, f"{len(missing)} missing functions, {len(added_members)} new fields and enumerators", sep="\n"
    )
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
