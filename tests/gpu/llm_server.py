"""A small LLM server: paged attention, continuous batching, a CUDA graph for each batch size, and sleep and wake.

Its weights and key-value cache are virtual memory, which sleeping releases and waking maps again at the same addresses.
"""

import random
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver

from frameworks.tensors import hash_tensors
from serve import serve_requests

LAYER_COUNT, WIDTH, HEAD_COUNT, VOCABULARY_SIZE = 12, 1024, 16, 32000
PAGE_TOKENS, PAGES_PER_SEQUENCE, MAX_BATCH_SIZE = 16, 8, 24
# Page 0 receives the writes of the rows that pad a batch.
PAGE_COUNT = 1 + MAX_BATCH_SIZE * PAGES_PER_SEQUENCE
GRAPH_BATCH_SIZES = [1, 2, 4, 6, 8, 12, 16, 20, MAX_BATCH_SIZE]
REQUEST_COUNT = 64
GRANULARITY_BYTES = 2 << 20


def call_driver(function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, f"{function.__name__} returned {status}"
    return results[0] if results else None


class SleepingTensor:
    """A half-precision tensor at fixed addresses, whose physical memory can be released."""

    def __init__(self, *shape: int) -> None:
        self._bytes = -(-2 * torch.Size(shape).numel() // GRANULARITY_BYTES) * GRANULARITY_BYTES
        self._address = int(call_driver(driver.cuMemAddressReserve, self._bytes, 0, 0, 0))
        self.map_memory()
        interface = {"shape": shape, "typestr": "<f2", "data": (self._address, False), "version": 2}
        self.tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")

    def map_memory(self) -> None:
        properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        handle = call_driver(driver.cuMemCreate, self._bytes, properties, 0)
        call_driver(driver.cuMemMap, self._address, self._bytes, 0, handle, 0)
        call_driver(driver.cuMemSetAccess, self._address, self._bytes, [access], 1)
        call_driver(driver.cuMemRelease, handle)

    def release_memory(self) -> None:
        call_driver(driver.cuMemUnmap, self._address, self._bytes)


@dataclass
class Sequence:
    tokens: list[int]
    final_length: int
    position: int = 0
    pages: list[int] = field(default_factory=list)


class Server:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self._embeddings = torch.randn(VOCABULARY_SIZE, WIDTH, dtype=torch.half, device="cuda")
        self._weights = SleepingTensor(LAYER_COUNT, 12 * WIDTH, WIDTH)
        self._cache = SleepingTensor(LAYER_COUNT, 2, PAGE_COUNT, PAGE_TOKENS, WIDTH)
        self._weights.tensor.normal_(std=WIDTH**-0.5)
        self._cache.tensor.zero_()
        # Each row is a token, its position, and its sequence's pages.
        self._inputs = torch.zeros(MAX_BATCH_SIZE, 2 + PAGES_PER_SEQUENCE, dtype=torch.long, device="cuda")
        self._outputs = torch.zeros(MAX_BATCH_SIZE, dtype=torch.long, device="cuda")
        self._graphs = {size: torch.cuda.CUDAGraph() for size in GRAPH_BATCH_SIZES}
        for size, graph in self._graphs.items():
            self._decode_batch(size)
            with torch.cuda.graph(graph):
                self._decode_batch(size)

    def _decode_batch(self, size: int) -> None:
        positions, pages = self._inputs[:size, 1:2], self._inputs[:size, 2:]
        slots = (pages.gather(1, positions // PAGE_TOKENS) * PAGE_TOKENS + positions % PAGE_TOKENS)[:, 0]
        mask = (torch.arange(PAGES_PER_SEQUENCE * PAGE_TOKENS, device="cuda") <= positions)[:, None, None]
        state = self._embeddings[self._inputs[:size, 0]]
        for weights, cache in zip(self._weights.tensor, self._cache.tensor, strict=True):
            projection, output, expansion, contraction = weights.split([3 * WIDTH, WIDTH, 4 * WIDTH, 4 * WIDTH])
            query, key, value = (torch.rms_norm(state, [WIDTH]) @ projection.T).chunk(3, dim=1)
            cache.view(2, -1, WIDTH).index_copy_(1, slots, torch.stack([key, value]))
            keys, values = cache[:, pages].view(2, size, -1, HEAD_COUNT, WIDTH // HEAD_COUNT).transpose(2, 3)
            scores = query.view(size, HEAD_COUNT, 1, -1) @ keys.mT
            state = state + (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ values).view(size, WIDTH) @ output
            state = state + torch.nn.functional.silu(torch.rms_norm(state, [WIDTH]) @ expansion.T) @ contraction
        self._outputs[:size] = (torch.rms_norm(state, [WIDTH]) @ self._embeddings.T).argmax(1)

    def generate_tokens(self) -> torch.Tensor:
        """Serves seeded requests, and returns all their tokens."""
        generator, free_pages = random.Random(0), list(range(1, PAGE_COUNT))
        prompts = [generator.choices(range(VOCABULARY_SIZE), k=generator.randint(4, 32)) for _ in range(REQUEST_COUNT)]
        sequences = [Sequence(prompt, generator.randint(40, PAGES_PER_SEQUENCE * PAGE_TOKENS)) for prompt in prompts]
        while batch := [item for item in sequences if len(item.tokens) < item.final_length][:MAX_BATCH_SIZE]:
            rows = [[0] * self._inputs.shape[1] for _ in range(MAX_BATCH_SIZE)]
            for row, sequence in zip(rows, batch, strict=False):
                if sequence.position % PAGE_TOKENS == 0:
                    sequence.pages.append(free_pages.pop())
                row[: 2 + len(sequence.pages)] = [
                    sequence.tokens[sequence.position],
                    sequence.position,
                    *sequence.pages,
                ]
            self._inputs.copy_(torch.tensor(rows), non_blocking=True)
            self._graphs[min(size for size in GRAPH_BATCH_SIZES if size >= len(batch))].replay()
            for sequence, token in zip(batch, self._outputs.tolist(), strict=False):
                sequence.position += 1
                if sequence.position == len(sequence.tokens):
                    sequence.tokens.append(token)
                if len(sequence.tokens) == sequence.final_length:
                    free_pages += sequence.pages
        return torch.tensor([token for sequence in sequences for token in sequence.tokens])

    def sleep_and_wake(self) -> None:
        """Moves the weights to host memory and back, and discards the cache."""
        saved_weights = self._weights.tensor.cpu()
        for tensor in (self._weights, self._cache):
            tensor.release_memory()
        for tensor in (self._weights, self._cache):
            tensor.map_memory()
        self._weights.tensor.copy_(saved_weights)
        self._cache.tensor.zero_()


def check_tokens(server: Server) -> str:
    tokens = server.generate_tokens()
    server.sleep_and_wake()
    assert torch.equal(tokens, server.generate_tokens()), "the tokens differ after a sleep"
    return f"{hash_tensors([tokens])} {len(tokens)} tokens, {len(tokens.unique())} distinct"


def time_generation(server: Server) -> float:
    start = time.perf_counter()
    server.generate_tokens()
    return time.perf_counter() - start


if __name__ == "__main__":
    server = Server()
    serve_requests({"llm-tokens": lambda: check_tokens(server), "llm-serving": lambda: time_generation(server)})
