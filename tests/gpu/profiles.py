"""Profiles workloads with `torch.profiler` or JAX's profiler, and prints each one's kernels as a line of JSON.

A kernel is described by its name and by the operator that launched it, with its count and total microseconds.
"""

import faulthandler
import gzip
import json
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

PROFILED_STEP_COUNT = 3
# Natively, PyTorch lists a kernel a second time under any such event that its launch happened to cause.
CUPTI_OVERHEADS = {
    "Activity Buffer Request",
    "Buffer Flush",
    "Command Buffer Full",
    "Lazy Function Loading",
    "Runtime Triggered Module Loading",
}


def print_kernels(workload: str, kernels: Iterable[tuple[str, float]]) -> None:
    totals: dict[str, tuple[int, float]] = {}
    for description, microseconds in kernels:
        count, total = totals.get(description, (0, 0))
        totals[description] = (count + 1, total + microseconds)
    print(json.dumps({workload: totals}), flush=True)


def profile_torch_step(workload: str, run_step: Callable[[], object]) -> None:
    import torch

    run_step()
    torch.cuda.synchronize()
    # Kernels that share the GPU with another process take longer, so the modes take turns.
    print("ready", flush=True)
    input()
    with torch.profiler.profile() as profile:
        for _ in range(PROFILED_STEP_COUNT):
            run_step()
        torch.cuda.synchronize()
    operators = [event for event in profile.events() if event.name not in CUPTI_OVERHEADS]
    kernels = [(event.name, kernel) for event in operators for kernel in event.kernels]
    # Pageable copies go through pinned buffers in the worker, so copies are named differently.
    print_kernels(
        workload,
        (
            (f"{name}: {kernel.name}", kernel.duration)
            for name, kernel in kernels
            if not kernel.name.startswith("Memcpy")
        ),
    )


def profile_torch() -> None:
    import models

    trainer, batch = models.ResnetTrainer(), [tensor.cuda() for tensor in models.generate_images(32)]
    trainer.step(*batch)
    profile_torch_step("resnet-training", lambda: trainer.step(*batch))
    model, prompt = models.create_gpt2().eval(), models.generate_tokens(1, 16).cuda()
    profile_torch_step("gpt2-decoding", lambda: models.decode_tokens(model, prompt, 8))


def profile_jax() -> None:
    import jax

    # Without a matrix product, no autotuning can select different kernels.
    run_step = jax.jit(lambda values: jax.nn.softmax(jax.numpy.cumsum(jax.numpy.tanh(values), axis=1)))
    values = run_step(jax.numpy.ones((4096, 4096))).block_until_ready()
    print("ready", flush=True)
    input()
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            for _ in range(PROFILED_STEP_COUNT):
                values = run_step(values).block_until_ready()
        events = json.loads(gzip.decompress(next(Path(directory).rglob("*.trace.json.gz")).read_bytes()))["traceEvents"]
    kernels = [event for event in events if "kernel_details" in event.get("args", {})]
    print_kernels("jax", ((f"{event['args'].get('hlo_module')}: {event['name']}", event["dur"]) for event in kernels))


if __name__ == "__main__":
    faulthandler.enable()
    {"torch": profile_torch, "jax": profile_jax}[sys.argv[1]]()
