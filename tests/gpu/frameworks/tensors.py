"""Helpers shared by the PyTorch checks."""

from collections.abc import Iterable

import torch

import frameworks


def hash_tensors(tensors: Iterable[torch.Tensor]) -> str:
    on_host = (tensor.detach().cpu().resolve_conj() for tensor in tensors)
    # NumPy has no bfloat16, and widening it loses nothing.
    widened = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor for tensor in on_host)
    return frameworks.hash_arrays(*(tensor.numpy() for tensor in widened))


def generate_random(*shape: int) -> torch.Tensor:
    """Returns a tensor on the GPU, seeded by `shape`."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).cuda()


def expect_close(actual: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=1e-2, atol=1e-2)
