"""Times Python workloads on request, in the protocol of `serve.py`."""

import functools
import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "gpu"))

from serve import serve_requests

# A function that leaves the GPU idle when it returns, and the number of operations that one call performs.
Workload = tuple[Callable[[], object], int]


def repeat_action(
    action: Callable[[], object], count: int, synchronize: Callable[[], object], operations_per_action: int = 1
) -> Workload:
    def run_all() -> None:
        for _ in range(count):
            action()
        synchronize()

    return run_all, count * operations_per_action


def serve_timings(*factories: Callable[[], Workload], free_memory: Callable[[], object] = gc.collect) -> None:
    """Responds with seconds per operation. The factory `prepare_a_b` handles the request `a-b`.

    Only the most recently requested workload is kept, and the request `release` frees that one too.
    """
    prepared: dict[Callable[[], Workload], Workload] = {}

    def release() -> float:
        prepared.clear()
        free_memory()
        return 0

    def take_sample(factory: Callable[[], Workload]) -> float:
        if factory not in prepared:
            release()
            prepared[factory] = factory()
        run, operation_count = prepared[factory]
        start_time = time.perf_counter()
        run()
        return float((time.perf_counter() - start_time) / operation_count)

    handlers: dict[str, Callable[[], object]] = {
        factory.__name__.removeprefix("prepare_").replace("_", "-"): functools.partial(take_sample, factory)
        for factory in factories
    }
    serve_requests(handlers | {"release": release})
