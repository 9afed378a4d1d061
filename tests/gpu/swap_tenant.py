"""The requests that a PyTorch tenant of `swap.py` handles."""

import ctypes
import functools
import itertools
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.multiprocessing

from frameworks.tensors import hash_tensors
from models import GPU, ResnetTrainer, create_resnet50, generate_images
from serve import serve_requests

# A layer of a served model has 128 MiB.
LAYER_WIDTH, LAYERS_PER_GIB = 8192, 8
PROMPT_COUNT = 4
TRAINING_WIDTH = 2048
STEPS_PER_CAPTURE = 50
BUSY_FRACTION = 0.3


@functools.lru_cache(maxsize=1)
def load_layers(gibibytes: int) -> list[torch.Tensor]:
    torch.manual_seed(gibibytes)
    shape = (LAYER_WIDTH, LAYER_WIDTH)
    return [torch.randn(shape, device=GPU, dtype=torch.bfloat16) for _ in range(gibibytes * LAYERS_PER_GIB)]


def answer_prompt(gibibytes: int, prompt: int) -> str:
    values = torch.arange(LAYER_WIDTH, device=GPU).add(prompt).sin().bfloat16()
    for layer in load_layers(gibibytes):
        values = (layer @ values).mul(LAYER_WIDTH**-0.5).sin()
    return hash_tensors([values.float()])


def allocate_managed(count: int) -> torch.Tensor:
    address = ctypes.c_uint64()
    assert ctypes.CDLL("libcuda.so.1").cuMemAllocManaged(ctypes.byref(address), ctypes.c_size_t(4 * count), 1) == 0
    interface = {"shape": (count,), "typestr": "<f4", "data": (address.value, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=GPU).zero_()


def update_shared_tensor(pipe: Connection) -> None:
    shared = pipe.recv()
    while pipe.recv():
        shared.mul_(0.5).add_(0.01)
        torch.cuda.synchronize()
        pipe.send(True)


class Training:
    """Each step replays a graph, trains eagerly on a batch of another size, and updates managed and shared tensors."""

    def __init__(self, is_shared: bool) -> None:
        torch.manual_seed(0)
        layers = [(torch.nn.Linear(TRAINING_WIDTH, TRAINING_WIDTH, device=GPU), torch.nn.Tanh()) for _ in range(6)]
        self._model = torch.nn.Sequential(*itertools.chain(*layers))
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01, momentum=0.9)
        self._batch = torch.randn(1024, TRAINING_WIDTH, device=GPU)
        self._managed = allocate_managed(self._batch.numel()).view_as(self._batch)
        self._shared = torch.zeros(4096, TRAINING_WIDTH, device=GPU)
        self._pipe = None
        if is_shared:
            context = torch.multiprocessing.get_context("spawn")
            self._pipe, child_pipe = context.Pipe()
            context.Process(target=update_shared_tensor, args=(child_pipe,), daemon=True).start()
            child_pipe.close()
            self._pipe.send(self._shared)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._step_count = 0
        self._run_step()

    def _train_on(self, row_count: int) -> None:
        self._optimizer.zero_grad(set_to_none=False)
        inputs = (self._batch + self._managed + self._shared[: len(self._batch)])[:row_count]
        (self._model(inputs) - self._batch[:row_count]).square().mean().backward()
        self._optimizer.step()

    def _run_step(self) -> None:
        self._train_on(1 + self._step_count * 37 % len(self._batch))
        if self._graph is None or self._step_count % STEPS_PER_CAPTURE == 0:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._train_on(len(self._batch))
        self._graph.replay()
        self._managed.mul_(0.5).add_(self._model[0].bias.detach())
        self._shared.add_(self._model[2].bias.detach())
        if self._pipe:
            torch.cuda.synchronize()
            self._pipe.send(True)
            self._pipe.recv()
        self._step_count += 1

    def run(self, step_count_file: Path) -> str:
        """Trains until the file exists and that many steps have run. Returns the steps and a hash of the weights."""
        while not step_count_file.exists() or self._step_count < int(step_count_file.read_text() or 0):
            self._run_step()
            if self._step_count % 8 == 0:
                torch.cuda.synchronize()
        weights = [parameter.detach() for parameter in self._model.parameters()]
        assert all(tensor.isfinite().all() for tensor in weights)
        return f"{self._step_count} {hash_tensors([*weights, self._managed, self._shared])}"


@functools.cache
def get_training() -> Training:
    return Training(is_shared="PYTORCH_CUDA_ALLOC_CONF" not in os.environ)


def count_nonzero_bytes() -> int:
    """Counts the bytes that are not 0 in 4 GiB of new memory."""
    return sum(int(part.count_nonzero()) for part in torch.empty(4 << 30, dtype=torch.uint8, device=GPU).split(1 << 24))


@functools.cache
def prepare_training_step() -> Callable[[], float]:
    trainer, (images, labels) = ResnetTrainer(), (tensor.to(GPU) for tensor in generate_images(128))
    for _ in range(3):
        trainer.step(images, labels)
    return lambda: float(trainer.step(images, labels).item())


def time_training_round() -> float:
    """Returns the seconds of four steps, the first of which allocates all activations again."""
    step, start = prepare_training_step(), time.perf_counter()
    torch.cuda.empty_cache()
    for _ in range(4):
        step()
    return time.perf_counter() - start


def time_new_allocation() -> float:
    """Returns the seconds to allocate and free memory of a size that has not just been freed."""
    torch.cuda.empty_cache()
    torch.cuda.mem_get_info()
    start = time.perf_counter()
    tensors = [torch.empty(20 << 20, dtype=torch.uint8, device=GPU) for _ in range(20)]
    tensors.clear()
    torch.cuda.empty_cache()
    torch.cuda.mem_get_info()
    return (time.perf_counter() - start) / 20


def measure_training_rate(seconds: float) -> float:
    step, start, step_count = prepare_training_step(), time.perf_counter(), 0
    while time.perf_counter() < start + seconds:
        step()
        step_count += 1
    return step_count / (time.perf_counter() - start)


@functools.cache
def prepare_inference() -> tuple[Callable[[], float], float]:
    """Returns a function that times one request, and its usual result."""
    model = create_resnet50().to(memory_format=torch.channels_last).half().eval()
    image = generate_images(1)[0].half().to(GPU)

    def time_request() -> float:
        start = time.perf_counter()
        with torch.inference_mode():
            model(image).argmax().item()
        return time.perf_counter() - start

    return time_request, statistics.median(time_request() for _ in range(50))


def measure_latency(seconds: float) -> str:
    """Returns the median and the 99th percentile, in seconds."""
    (time_request, usual_seconds), rng = prepare_inference(), random.Random(0)
    latencies, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end:
        time.sleep(rng.expovariate(BUSY_FRACTION / (1 - BUSY_FRACTION) / usual_seconds))
        latencies.append(time_request())
    return f"{statistics.median(latencies)} {statistics.quantiles(latencies, n=100)[-1]}"


if __name__ == "__main__":
    # The arguments are the seconds of a measurement, and for `train` the file with its step count.
    measurement_seconds = float(sys.argv[1])
    if len(sys.argv) > 2:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    prompts = itertools.product(range(1, 17), range(PROMPT_COUNT))
    serve_requests(
        {
            **{f"answer {size} {prompt}": functools.partial(answer_prompt, size, prompt) for size, prompt in prompts},
            "prepare-training": lambda: bool(get_training()),
            "train": lambda: get_training().run(Path(sys.argv[2])),
            "count-nonzero": count_nonzero_bytes,
            "training-round": time_training_round,
            "new-allocation": lambda: statistics.median(time_new_allocation() for _ in range(9)),
            "training-rate": lambda: measure_training_rate(measurement_seconds),
            "prepare-inference": lambda: prepare_inference()[1],
            "latency": lambda: measure_latency(measurement_seconds),
        }
    )
