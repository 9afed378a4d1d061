"""NVIDIA's maths libraries, through PyTorch."""

import torch

from frameworks.tensors import expect_close, generate_random, hash_tensors


def check_fft() -> str:
    results = []
    # A power of two, a prime and a batch of planes each use a different kind of plan.
    for signal in (generate_random(4, 256), generate_random(3, 127), generate_random(2, 24, 30).double()):
        spectrum = torch.fft.rfft2(signal)
        expect_close(spectrum, torch.fft.rfft2(signal.cpu()))
        results += [spectrum, torch.fft.irfft2(spectrum), torch.fft.fft(signal)]
    return hash_tensors(results)


def check_solver() -> str:
    results = []
    # Batched routines take arrays of device pointers.
    for matrix in (generate_random(48, 48), generate_random(4, 12, 12).double()):
        positive = matrix @ matrix.mT + 10 * torch.eye(matrix.shape[-1], device="cuda")
        solution = torch.linalg.solve(positive, matrix)
        expect_close(positive @ solution, matrix)
        results += [solution, torch.linalg.cholesky(positive), torch.linalg.inv(positive)]
        results += [*torch.linalg.qr(matrix), *torch.linalg.svd(matrix), *torch.linalg.eigh(positive)]
    # This status is computed on the device.
    failed_index = torch.linalg.cholesky_ex(-torch.eye(4, device="cuda")).info
    assert failed_index.item() > 0
    return hash_tensors([*results, failed_index])


def check_sparse() -> str:
    # Sums of small integers are exact in any order.
    dense, other = (2 * generate_random(64, 64)).round().clamp(min=2) - 2, generate_random(64, 8).round()
    rows, entries = dense.to_sparse_csr(), dense.to_sparse()
    products = [rows @ other, torch.sparse.mm(entries, other), rows @ other[:, 0].contiguous()]
    square = torch.sparse.mm(entries, entries).to_dense()
    expect_close(products[0], dense.cpu() @ other.cpu())
    expect_close(square, dense.cpu() @ dense.cpu())
    # Adding zero removes the sign from a zero.
    return hash_tensors(result + 0.0 for result in [*products, square])
