"""JAX, which replays jitted functions as graphs."""

# mypy: disable-error-code="import-not-found"

import jax
import numpy

from frameworks import hash_arrays

Layers = list[jax.Array]


def generate_random(*shape: int) -> jax.Array:
    # Requesting the GPU by name fails where JAX would otherwise fall back on the CPU.
    values = numpy.random.default_rng(shape).standard_normal(shape, numpy.float32)
    return jax.device_put(values / 4, jax.devices("gpu")[0])


def compute_loss(layers: Layers, inputs: jax.Array, targets: jax.Array) -> jax.Array:
    for layer in layers:
        inputs = jax.numpy.tanh(inputs @ layer)
    return ((inputs - targets) ** 2).mean()


def run_step(layers: Layers, inputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, Layers]:
    value, gradients = jax.value_and_grad(compute_loss)(layers, inputs, targets)
    return value, [layer - 0.1 * gradient for layer, gradient in zip(layers, gradients, strict=True)]


def check_training() -> str:
    layers, batch, losses = (
        [generate_random(16, 32), generate_random(32, 32), generate_random(32, 8)],
        (generate_random(24, 16), generate_random(24, 8)),
        [],
    )
    jitted = jax.jit(run_step)
    for _ in range(20):
        value, layers = jitted(layers, *batch)
        losses.append(float(value))
    assert losses[-1] < losses[0]
    return hash_arrays(numpy.array(losses), *map(numpy.asarray, layers))


def check_callback() -> str:
    def roll_on_host(_: jax.Array, values: jax.Array) -> jax.Array:
        result_shape = jax.ShapeDtypeStruct(values.shape, values.dtype)
        return 2 * jax.pure_callback(lambda on_host: numpy.roll(numpy.asarray(on_host), 1), result_shape, values)

    start = generate_random(64)
    end = numpy.asarray(jax.jit(lambda values: jax.lax.fori_loop(0, 5, roll_on_host, values))(start))
    assert (end == 32 * numpy.roll(numpy.asarray(start), 5)).all()
    return hash_arrays(end)
