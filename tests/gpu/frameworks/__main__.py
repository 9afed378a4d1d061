"""Serves the checks of the module that the argument names."""

import importlib
import os
import sys
import tempfile

from frameworks import CHECKS
from serve import serve_requests

name = sys.argv[1]
# Caches start empty, or one mode would run what another had compiled and tuned.
with tempfile.TemporaryDirectory(prefix="outboard-cache-", ignore_cleanup_errors=True) as cache:
    os.environ.update(
        {f"{tool}_CACHE_DIR": f"{cache}/{tool}" for tool in ("TORCHINDUCTOR", "TRITON", "CUPY", "NUMBA")},
        CUBLAS_WORKSPACE_CONFIG=":4096:8",
        TORCHINDUCTOR_COMPILE_THREADS="1",
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        # Tuning chooses kernels by their times, and different kernels round differently.
        XLA_FLAGS="--xla_gpu_autotune_level=0",
    )
    module = importlib.import_module(f"frameworks.{name}")
    serve_requests({check.replace("_", "-"): getattr(module, f"check_{check}") for check in CHECKS[name]})
