"""Small programs in each framework, for `compare.py`. Each returns a hash of what it computed."""

import hashlib
from typing import Any

# Each module runs in its own process, and has a function `check_NAME` for each name in its list.
CHECKS = {
    "torch_libraries": ["fft", "solver", "sparse"],
    "torch_streams": ["graphs", "data_loader"],
    "torch_compilers": ["triton_kernels", "compiled"],
    "torch_memory": ["expandable_segments", "nccl"],
    "torch_sharing": ["tensors_and_events"],
    "cupy_arrays": ["elementwise", "raw_kernel", "fft", "managed", "pinned"],
    "jax_steps": ["training", "callback"],
    "numba_kernels": ["kernels", "host_memory"],
    "environment": ["nvml", "nvidia_smi", "launch_blocking", "visible_devices"],
}


def hash_arrays(*arrays: Any) -> str:
    """Returns a hash of the NumPy `arrays`, which must be finite."""
    hasher = hashlib.sha256()
    for array in arrays:
        # Two runs that both diverged would have equal hashes, and prove nothing.
        if not (abs(array) < float("inf")).all():
            raise ValueError("a result is not finite")
        hasher.update(array.tobytes())
    return hasher.hexdigest()[:16]
