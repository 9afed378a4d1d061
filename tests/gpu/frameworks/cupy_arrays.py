"""CuPy, which compiles its kernels with NVRTC."""

# mypy: disable-error-code="import-not-found"

import cupy
import cupyx
import numpy

from frameworks import hash_arrays

ELEMENT_COUNT = 4096
REVERSE_SOURCE = """
__constant__ int bias;
extern "C" __global__ void reverse(int *words) {
    extern __shared__ int staged[];
    int *word = words + blockIdx.x * blockDim.x + threadIdx.x;
    staged[threadIdx.x] = *word;
    __syncthreads();
    *word = staged[blockDim.x - 1 - threadIdx.x] + bias;
}
"""
SIGNAL = numpy.random.default_rng(0).standard_normal(ELEMENT_COUNT).astype(numpy.float32)
WORDS = numpy.arange(ELEMENT_COUNT, dtype=numpy.int32)


def check_elementwise() -> str:
    signal = cupy.asarray(SIGNAL)
    squared = cupy.ElementwiseKernel("T x, T y", "T z", "z = (x - y) * (x - y)", "squared")(signal, signal[::-1])
    numpy.testing.assert_allclose(squared.get(), (SIGNAL - SIGNAL[::-1]) ** 2, rtol=1e-5)
    return hash_arrays(squared.get(), cupy.sin(signal).get(), cupy.sort(signal).get())


def check_raw_kernel() -> str:
    words = cupy.asarray(WORDS)
    launch_arguments = ((ELEMENT_COUNT // 128,), (128,), (words,))
    cupy.RawKernel(REVERSE_SOURCE, "reverse")(*launch_arguments, shared_mem=512)
    assert (words.get() == WORDS.reshape(-1, 128)[:, ::-1].ravel()).all()
    module = cupy.RawModule(code=REVERSE_SOURCE)
    cupy.ndarray((1,), cupy.int32, module.get_global("bias")).set(numpy.array([7], numpy.int32))
    module.get_function("reverse")(*launch_arguments, shared_mem=512)
    assert (words.get() == WORDS + 7).all()
    return hash_arrays(words.get())


def check_fft() -> str:
    plane = SIGNAL.reshape(64, 64).astype(numpy.complex64)
    spectrum = cupy.fft.fft2(cupy.asarray(plane)).get()
    numpy.testing.assert_allclose(spectrum, numpy.fft.fft2(plane), atol=1e-2)
    return hash_arrays(spectrum, cupy.fft.rfft(cupy.asarray(SIGNAL[:1000])).get())


def check_managed() -> str:
    memory = cupy.cuda.malloc_managed(WORDS.nbytes)
    on_device = cupy.ndarray(ELEMENT_COUNT, cupy.int32, memory)
    on_host = numpy.ctypeslib.as_array(
        (numpy.ctypeslib.as_ctypes_type(numpy.int32) * ELEMENT_COUNT).from_address(memory.ptr)
    )
    on_host[:] = WORDS
    for _ in range(3):
        on_device += 10
        cupy.cuda.Device().synchronize()
        on_host += 1
    assert (on_host == WORDS + 33).all()
    return hash_arrays(on_device.get())


def check_pinned() -> str:
    source, result = cupyx.empty_like_pinned(WORDS), cupyx.empty_like_pinned(WORDS)
    words, snapshots = cupy.empty(ELEMENT_COUNT, cupy.int32), []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for round_index in range(3):
            source[:] = WORDS * round_index
            words.set(source, stream)
            words += 10
            words.get(stream, out=result, blocking=False)
            stream.launch_host_func(lambda _: snapshots.append(result.copy()), None)
            stream.synchronize()
            assert (snapshots[round_index] == WORDS * round_index + 10).all()
    return hash_arrays(*snapshots)
