"""Queries about the machine that runs the benchmark."""

import os
import platform
import shutil
import subprocess
from pathlib import Path


def _query_gpu(fields: str) -> str:
    """Returns comma-separated values of `fields` for the first GPU, or an empty string without nvidia-smi."""
    command = ["nvidia-smi", "--id=0", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() if shutil.which(command[0]) else ""


def query_free_gpu_bytes() -> int:
    mebibytes = _query_gpu("memory.free")
    return int(mebibytes) << 20 if mebibytes.isdigit() else 0


def describe_machine() -> str:
    gpu = _query_gpu("name,driver_version").replace(", ", ", driver ") or "No GPU"
    models = (line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name"))
    cpu = next(models, platform.machine()).rpartition(": ")[2]
    return f"{gpu}; {os.cpu_count()} cores of {cpu}; Linux {platform.release()}"
