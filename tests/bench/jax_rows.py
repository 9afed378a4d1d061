"""The JAX rows."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

# By default each process takes most of the GPU's memory, and falls back on the CPU if CUDA fails.
os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_PLATFORMS="cuda")

import jax
import jax.numpy as jnp

from timing import Workload, serve_timings


@contextlib.contextmanager
def lock_compilation_cache() -> Iterator[None]:
    """XLA selects kernels by timing them, so processes may differ. With a shared cache, the first selects for all."""
    cache = os.getenv("JAX_COMPILATION_CACHE_DIR")
    if cache:
        directory_descriptor = os.open(cache, os.O_RDONLY)
        fcntl.flock(directory_descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if cache:
            os.close(directory_descriptor)


def create_descent_workload(width: int, layers: int, steps: int) -> Workload:
    inputs, *initial = (jax.random.normal(jax.random.key(seed), (width, width)) / 16 for seed in range(1 + layers))

    def compute_loss(weights: list[jax.Array], batch: jax.Array) -> jax.Array:
        hidden = batch
        for weight in weights[:-1]:
            hidden = jnp.tanh(hidden @ weight)
        return jnp.mean((hidden @ weights[-1] - batch) ** 2)

    def update_weights(weights: list[jax.Array], batch: jax.Array) -> list[jax.Array]:
        return [
            weight - 0.01 * gradient
            for weight, gradient in zip(weights, jax.grad(compute_loss)(weights, batch), strict=True)
        ]

    step = jax.jit(update_weights)
    with lock_compilation_cache():
        jax.block_until_ready(step(initial, inputs))

    def run_steps() -> None:
        weights = initial
        for _ in range(steps):
            weights = step(weights, inputs)
        jax.block_until_ready(weights)

    return run_steps, steps


def prepare_jax_step() -> Workload:
    return create_descent_workload(width=256, layers=2, steps=1000)


def prepare_jax_training() -> Workload:
    return create_descent_workload(width=1024, layers=8, steps=200)


if __name__ == "__main__":
    serve_timings(prepare_jax_step, prepare_jax_training)
