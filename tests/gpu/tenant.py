"""The requests that a PyTorch tenant of `sharing.py` handles."""

import os
import time
from collections.abc import Callable

import torch

import workloads
from models import GPU
from serve import serve_requests

MEASUREMENT_SECONDS = 6
# Excluded at each end of a measurement, since the tenants do not start and stop simultaneously.
MARGIN_SECONDS = 0.75


def allocate_until_failure() -> str:
    """Returns the MiB allocated before the first out-of-memory error."""
    tensors: list[torch.Tensor] = []
    try:
        while len(tensors) < 1024:
            tensors.append(torch.ones(64 << 20, dtype=torch.uint8, device=GPU))
    except torch.OutOfMemoryError:
        count = len(tensors)
        tensors.clear()
        torch.cuda.empty_cache()
        return str(64 * count)
    raise AssertionError("64 GiB were allocated without an out-of-memory error")


def trigger_device_assert() -> object:
    return torch.zeros(4, device=GPU)[torch.tensor([9], device=GPU)].item()


def measure_rate(work: Callable[[], object], seconds: float = MEASUREMENT_SECONDS, pause: float = 0) -> float:
    """Returns calls of `work` per second. Without a `pause`, the next call is enqueued while the GPU runs one."""
    end_times, previous, start = [], torch.cuda.Event(), time.monotonic()
    while time.monotonic() < start + seconds:
        work()
        current = torch.cuda.Event()
        current.record()
        (current if pause else previous).synchronize()
        previous = current
        end_times.append(time.monotonic() - start)
        time.sleep(pause)
    torch.cuda.synchronize()
    measured_times = [end for end in end_times if MARGIN_SECONDS < end < seconds - MARGIN_SECONDS]
    return (len(measured_times) - 1) / (measured_times[-1] - measured_times[0])


def prepare_matmuls(side: int, count: int) -> Callable[[], object]:
    matrix = torch.ones(side, side, dtype=torch.bfloat16, device=GPU)
    result = matrix @ matrix
    return lambda: [torch.matmul(matrix, matrix, out=result) for _ in range(count)]


def prepare_short_kernels(count: int) -> Callable[[], object]:
    """Each kernel takes about 30 µs, several times longer than its launch from Python."""
    numbers = torch.ones(16 << 20, device=GPU)
    return lambda: [numbers.neg_() for _ in range(count)]


def prepare_training_step() -> Callable[[], object]:
    """A typical training loop: each step's loss is read before the next begins."""
    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(4096, 4096, device=GPU), torch.nn.ReLU())]
    model, batch = torch.nn.Sequential(*layers).bfloat16(), torch.randn(16384, 4096, device=GPU, dtype=torch.bfloat16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(batch).mean()
        loss.backward()
        optimizer.step()
        return float(loss.item())

    step()
    return step


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    serve_requests(
        {
            "train": lambda: f"{workloads.run_matmul()} {workloads.run_resnet_training()}",
            "size": lambda: torch.cuda.get_device_properties(0).total_memory >> 20,
            "exhaust-memory": allocate_until_failure,
            "fault": trigger_device_assert,
            "long-kernels": lambda: measure_rate(prepare_matmuls(8192, 20)),
            "short-kernels": lambda: measure_rate(prepare_short_kernels(500)),
            "small-matmuls": lambda: measure_rate(prepare_matmuls(2048, 500), seconds=4),
            "training": lambda: measure_rate(prepare_training_step()),
            "training-short": lambda: measure_rate(prepare_training_step(), seconds=2.5),
            "matmuls-short": lambda: measure_rate(prepare_matmuls(8192, 20), seconds=2.5),
            "mostly-idle": lambda: measure_rate(prepare_matmuls(2048, 1), seconds=3, pause=0.1),
        }
    )
