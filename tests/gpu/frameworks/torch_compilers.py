"""Kernels that Triton and torch.compile generate at run time."""

# mypy: disable-error-code="import-not-found, untyped-decorator"

import torch
import triton
import triton.language as tl

from frameworks.tensors import expect_close, generate_random, hash_tensors


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor, product: tl.tensor, size: tl.constexpr) -> None:
    square = tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]
    offsets = tl.program_id(0) * size * size + square
    tl.store(product + offsets, tl.dot(tl.load(left + offsets), tl.load(right + square)))


def check_triton_kernels() -> str:
    results = []
    # The larger needs more shared memory than the default limit.
    for size in (32, 128):
        left, right = generate_random(3, size, size).half(), generate_random(size, size).half()
        product = torch.empty(3, size, size, device="cuda")
        multiply[(3,)](left, right, product, size)
        expect_close(product, left.cpu().float() @ right.cpu().float())
        results.append(product)
    return hash_tensors(results)


def check_compiled() -> str:
    def apply_layer(inputs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return torch.tanh(inputs @ weights) * 2 + inputs

    # No reductions, whose rounding would depend on the block size that tuning chose. This mode also replays graphs.
    compiled = torch.compile(apply_layer, mode="reduce-overhead")
    weights, results = generate_random(32, 32), []
    for round_index in range(4):
        inputs = generate_random(16, 32) + round_index
        results.append(compiled(inputs, weights).clone())
        expect_close(results[-1], apply_layer(inputs, weights))
    return hash_tensors(results)
