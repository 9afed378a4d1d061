"""Numba, which links its kernels at run time and calls the driver directly."""

# mypy: disable-error-code="import-not-found, untyped-decorator"

from typing import Any

import numpy

from frameworks import hash_arrays
from frameworks.numba_loader import cuda

BLOCK_COUNT, THREADS_PER_BLOCK = 32, 128
WORDS = numpy.arange(BLOCK_COUNT * THREADS_PER_BLOCK, dtype=numpy.int32)


@cuda.jit
def triple_words(words: Any) -> None:
    words[cuda.grid(1)] *= 3


@cuda.jit
def count_digits(words: Any, counts: Any) -> None:
    cuda.atomic.add(counts, words[cuda.grid(1)] % 10, 1)


def check_kernels() -> str:
    stream = cuda.stream()
    words, counts = cuda.to_device(WORDS, stream), cuda.to_device(numpy.zeros(10, numpy.int32), stream)
    triple_words[BLOCK_COUNT, THREADS_PER_BLOCK, stream](words)
    count_digits[BLOCK_COUNT, THREADS_PER_BLOCK, stream](words, counts)
    results = words.copy_to_host(stream=stream), counts.copy_to_host(stream=stream)
    stream.synchronize()
    assert (results[1] == numpy.bincount(3 * WORDS % 10)).all()
    return hash_arrays(*results)


def check_host_memory() -> str:
    registered = WORDS.copy()
    mapped, managed = cuda.mapped_array(WORDS.shape, WORDS.dtype), cuda.managed_array(WORDS.shape, WORDS.dtype)
    results = [numpy.asarray(array) for array in (mapped, managed, registered)]
    results[0][:] = results[1][:] = WORDS
    with cuda.mapped(registered) as view:
        for _ in range(2):
            for on_device, on_host in zip((mapped, managed, view), results, strict=True):
                triple_words[BLOCK_COUNT, THREADS_PER_BLOCK](on_device)
                cuda.synchronize()
                on_host += 1
    assert all((result == 9 * WORDS + 4).all() for result in results)
    return hash_arrays(*results)
