"""Prints a hash of each operator's results and gradients, for one shard of PyTorch's operator database."""

import hashlib
import itertools
import os
import re
import sys
import traceback
import warnings
from typing import Any

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

SAMPLE_COUNT = 4
REPETITION_COUNT = 3
DTYPES = [torch.float32, torch.bfloat16, torch.int64]


def find_tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def hash_results(operator: Any, dtype: torch.dtype) -> str:
    torch.manual_seed(0)
    hasher, is_differentiable = hashlib.sha256(), operator.supports_autograd and dtype == torch.float32
    samples = operator.sample_inputs("cuda", dtype, requires_grad=is_differentiable)
    for sample in itertools.islice(samples, SAMPLE_COUNT):
        results = find_tensors(operator(sample.input, *sample.args, **sample.kwargs))
        dense = [result.to_dense() for result in results]
        inputs = [tensor for tensor in find_tensors([sample.input, sample.args]) if tensor.requires_grad]
        if inputs and (sums := [result.real.sum() for result in dense if result.requires_grad]):
            gradients = find_tensors(torch.autograd.grad(sums, inputs, allow_unused=True))
            dense += [gradient.to_dense() for gradient in gradients]
        for result in dense:
            hasher.update(repr(result.detach().resolve_conj().cpu().tolist()).encode())
    return hasher.hexdigest()[:16]


def run_operator(operator: Any, dtype: torch.dtype) -> str:
    """Returns the hash, or "failed" as in suites.py."""
    try:
        return hash_results(operator, dtype)
    except Exception:
        traceback.print_exc(limit=-2)
        return "failed"


def main(shard: int, shard_count: int, pattern: str) -> None:
    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(True, warn_only=True)
    for operator, dtype in itertools.product(op_db[shard::shard_count], DTYPES):
        name = f"{operator.full_name}:{dtype}".replace(" ", "_")
        if dtype in operator.supported_dtypes("cuda") and re.search(pattern, name):
            result, *other_results = {run_operator(operator, dtype) for _ in range(REPETITION_COUNT)}
            print(f"\nresult {name} {'intermittent' if other_results else result}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
