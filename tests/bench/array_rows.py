"""The CuPy and Numba rows."""

# mypy: disable-error-code="import-not-found, untyped-decorator"

from typing import Any

import cupy

from timing import Workload, repeat_action, serve_timings


def prepare_cupy_stencil() -> Workload:
    """Jacobi steps, reading the largest change after every twenty."""
    grid = cupy.zeros((1024, 1024), cupy.float32)
    grid[0] = 1

    def run_jacobi_steps() -> None:
        before = grid.copy()
        for _ in range(20):
            grid[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4
        float(abs(grid - before).max())

    return repeat_action(run_jacobi_steps, 40, cupy.cuda.Device().synchronize, operations_per_action=20)


def prepare_numba_kernels() -> Workload:
    from frameworks.numba_loader import cuda

    @cuda.jit
    def scale_values(values: Any) -> None:
        values[cuda.grid(1)] *= 0.999

    on_device = cuda.to_device(cupy.ones(1 << 18, cupy.float32).get())
    return repeat_action(lambda: scale_values[1024, 256](on_device), 3000, cuda.synchronize)


def prepare_cupy_managed() -> Workload:
    pool = cupy.cuda.MemoryPool(cupy.cuda.malloc_managed)
    with cupy.cuda.using_allocator(pool.malloc):
        matrix = cupy.ones((2048, 2048), cupy.float32)

    def multiply() -> None:
        with cupy.cuda.using_allocator(pool.malloc):
            assert float((matrix @ matrix)[0, 0]) == 2048

    return repeat_action(multiply, 100, cupy.cuda.Device().synchronize)


if __name__ == "__main__":
    serve_timings(prepare_cupy_stencil, prepare_numba_kernels, prepare_cupy_managed)
