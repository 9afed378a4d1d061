"""Compares the client's symbols with the driver's. As a program, it prints cuGetProcAddress's result for each."""

import ctypes
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from harness import ROOT
from process import Failure

CLIENT = ROOT / "dist/lib/libcuda.so.1"
VERSIONS = [1000 * major + 10 * minor for major in range(2, 14) for minor in range(10)]


def list_symbols(library: Path) -> set[str]:
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return set(re.findall(r" T (cu\w+)", listing))


def find_driver_path() -> Path:
    """Returns the path of NVIDIA's driver, which this process loads because the client is not on its library path."""
    ctypes.CDLL("libcuda.so.1")
    return Path(re.findall(r"/\S*libcuda\.so\S*", Path("/proc/self/maps").read_text())[0])


def check_coverage(transcripts: Iterable[str]) -> str:
    """Checks that every driver symbol is exported, and is either unsupported or called by a hardware case."""
    driver_symbols = list_symbols(find_driver_path())
    if missing := driver_symbols - list_symbols(CLIENT):
        raise Failure(f"not exported: {' '.join(sorted(missing))}")
    reference = (ROOT / "docs/reference/calls.md").read_text()
    listed = re.findall(r"`(cu\w+)`", re.split(r"(?m)^## (?:Refused|Unsupported)", reference)[-1])
    unsupported = {name for name in driver_symbols if re.sub("_pt(sz|ds)$", "", name) in listed}
    statuses = [call for text in transcripts for call in re.findall(r"^(cu\w+): (\d+)", text, re.MULTILINE)]
    if untested := driver_symbols - unsupported - {name for name, _ in statuses}:
        raise Failure(f"never called: {' '.join(sorted(untested))}")
    succeeded = {name for name, status in statuses if status == "0"}
    totals = f"{len(driver_symbols)} exported, {len(unsupported)} unsupported"
    return f"{totals}, the rest compared, of which {len(succeeded)} succeeded"


def print_entry_points() -> None:
    """Addresses differ between the two libraries, so each is numbered by its first appearance under its name."""
    get_proc_address = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
    get_proc_address.argtypes = [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64, ctypes.c_void_p]
    for name in sorted(
        list_symbols(CLIENT) | {symbol.partition("_")[0] for symbol in list_symbols(CLIENT)} | {"cuNothing"}
    ):
        address_ids: dict[int | None, int] = {None: 0}
        for flags in range(4):
            changes, previous = [], None
            for version in VERSIONS:
                address, query_result = ctypes.c_void_p(), ctypes.c_int(-1)
                status = get_proc_address(
                    name.encode(), ctypes.byref(address), version, flags, ctypes.byref(query_result)
                )
                result = f"{status}/{query_result.value}/{address_ids.setdefault(address.value, len(address_ids))}"
                if result != previous:
                    changes.append(f"{version}:{result}")
                previous = result
            print(name, flags, *changes)


if __name__ == "__main__":
    print_entry_points()
