"""The benchmark's rows and their targets."""

from dataclasses import dataclass, replace

RATE = "GB/s"
UNITS = {"µs": 1e-6, "ms": 1e-3, "s": 1, "MB": 1e6, "×": 1}
MIB, GIB = 1 << 20, 1 << 30
# A mode is `NATIVE`, a link, or a link followed by `@` and a variant. `rdma@N` is the modelled fabric with a round trip
# of N µs, and TCP_MODEL is the modelled fabric with the latency and bandwidth of loopback TCP.
TCP_MODEL = "rdma@tcp"
LATENCY_MODES = {f"rdma@{latency}": latency for latency in (0, 20, 100, 250, 500)}
# The suffix of a mode that runs the build given by --baseline.
BASELINE = "@baseline"


@dataclass(frozen=True)
class Row:
    name: str
    program: str
    title: str
    unit: str
    # For a row in GB/s, the minimum rate. For any other, the maximum time as a multiple of native time.
    shm_target: float | None = None
    tcp_target: float | None = None
    # Whether the row is one of the applications in the geometric mean.
    in_suite: bool = False
    size_bytes: int = 256 * MIB
    # The benchmark to request with `size_bytes` as its argument, if the request is not simply `name`.
    benchmark: str = ""

    @property
    def request(self) -> str:
        return f"{self.benchmark} {self.size_bytes}" if self.benchmark else self.name

    def convert_to_unit(self, sample: float) -> float:
        return self.size_bytes / sample / 1e9 if self.unit == RATE else sample / UNITS[self.unit]


def format_size(size_bytes: float) -> str:
    power = (int(size_bytes).bit_length() - 1) // 10
    return f"{size_bytes / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _create_host_memory_row(
    benchmark: str, size_bytes: int, title: str, unit: str, shm: float | None = None, tcp: float | None = None
) -> Row:
    name = f"{benchmark}-{format_size(size_bytes).replace(' ', '').lower()}"
    return Row(name, "host_memory", title, unit, shm, tcp, size_bytes=size_bytes, benchmark=benchmark)


FIRST_CONTEXT = Row("first-context", "micro", "First context", "ms", 0.25, 0.25)
CUDASW = Row("cudasw", "cudasw", "CUDASW++, 20 queries in 500,000 proteins", "ms")

CALLS = [
    Row("launch-caller", "micro", "Launch, cost to the caller", "µs", 0.10, 0.15),
    Row("launch-sustained", "micro", "Launch, sustained", "µs", 1.05, 1.05),
    Row("launch-sync", "micro", "Launch, then synchronize", "µs", 1.05, 2.0),
    Row("read", "micro", "Read 4 bytes", "µs", 1.1, 2.3),
    Row("small-upload", "patterns", "Upload 4 pageable bytes, back to back", "µs", 0.35, 0.35),
    Row("event-life-cycle", "patterns", "Create, record and destroy an event", "µs", 0.65, 0.7),
    Row("event-query", "patterns", "Launch, record an event and query it", "µs", 0.85, 0.9),
    Row("pool-allocation", "patterns", "cudaMallocAsync, launch, cudaFreeAsync", "µs", 1.0, 1.2),
    Row("capture", "patterns", "Capture 200 launches, instantiate and destroy", "µs", 1.0, 1.25),
    Row("thrust", "patterns", "Thrust: allocate, fill, sort and reduce 100,000 integers", "µs", 1.05, 1.7),
    Row("eight-threads", "micro", "8 threads, each ten launches and a read", "µs", 1.1, 1.5),
    FIRST_CONTEXT,
    Row("pinned-upload", "micro", "Pinned upload, 256 MiB", RATE, 52, 20),
    Row("pinned-download", "micro", "Pinned download, 256 MiB", RATE, 52, 25),
    Row("pageable-upload", "micro", "Pageable upload, 256 MiB", RATE, 15, 8),
    Row("pageable-download", "micro", "Pageable download, 256 MiB", RATE, 20, 8),
    Row("beside-upload", "micro", "Launch, then synchronize, during another stream's upload", "µs"),
    Row("beside-download", "micro", "Launch, then synchronize, during another stream's download", "µs"),
]

APPLICATIONS = [
    Row("eager-operations", "torch", "PyTorch, small eager operation", "µs", 0.48, 0.52),
    Row("scalar-read", "torch", "PyTorch, x.sum().item()", "µs", 1.0, 1.5),
    Row("resnet-inference", "torch", "ResNet-50 inference, batch 1", "ms", 0.70, 0.78, in_suite=True),
    Row("gpt2-decoding", "torch", "GPT-2 decoding, eager, per token", "ms", 0.78, 0.85, in_suite=True),
    Row("resnet-training", "torch", "ResNet-50 training step, bf16, batch 128", "ms", 1.00, 1.015),
    Row("gpt2-training", "torch", "GPT-2 training step, bf16, 8 × 1024 tokens", "ms", 1.00, 1.015, in_suite=True),
    Row("lora-training", "torch", "LoRA training step of a small Llama", "ms", 0.75, 0.80),
    Row("offloading", "torch", "16 pinned tensors of 16 MiB go up, are scaled and come back", "ms", 1.02, 2.5),
    Row("jax-step", "jax", "JAX, small jitted step", "µs", 1.05, 1.5),
    Row("lammps-lj", "lammps", "LAMMPS lj, 256,000 atoms, per step", "ms", 1.02, 1.25, in_suite=True),
    Row("lammps-rhodo", "lammps", "LAMMPS rhodo, per step", "ms", in_suite=True),
    Row("resnet-from-pinned", "torch", "ResNet-50 training step from pinned batches", "ms", in_suite=True),
    Row("bert-inference", "torch", "BERT inference, 128 tokens", "ms", in_suite=True),
    Row("compiled-model", "torch", "torch.compile model", "µs", in_suite=True),
    Row("graph-replay", "torch", "CUDA graph replay and a read", "µs", in_suite=True),
    Row("fft-and-svd", "torch", "FFT and SVD", "ms", in_suite=True),
    Row("jax-training", "jax", "JAX training step", "µs", in_suite=True),
    Row("cupy-stencil", "arrays", "CuPy stencil step", "µs", in_suite=True),
    Row("numba-kernels", "arrays", "Numba kernel", "µs", in_suite=True),
    CUDASW,
]

HELD_OUT = [
    Row("llm-serving", "llm", "An LLM server with paged attention and CUDA graphs: 64 requests", "ms"),
    Row("policy-gradient", "further", "Policy gradient with its environment on the CPU, per step", "µs"),
    Row("lstm-training", "further", "LSTM training step on packed texts", "ms"),
    Row("sparse-solver", "further", "Conjugate gradients with cuSPARSE, per iteration", "µs"),
    Row("video-filter", "further", "A network on 720p video, per frame", "ms"),
    Row("k-means", "further", "k-means with CuPy, per iteration", "µs"),
    Row("graph-training", "further", "Graph network training step", "ms"),
]

# A launch and a synchronize that touch one page, by kind of memory, from the smallest allocation to the largest.
SCALING = {
    kind: [
        _create_host_memory_row(
            f"{kind}-update", size, f"Update one word of {format_size(size)} of {kind} memory", "µs", *targets
        )
        for size in sizes
    ]
    for kind, sizes, targets in (
        ("managed", (64 * MIB, GIB, 16 * GIB), (1.10, 2.3)),
        ("mapped", (64 * MIB, GIB, 16 * GIB), (1.10, 2.3)),
        ("registered", (64 * MIB, GIB), ()),
    )
}
MANAGED_RESIDENT = _create_host_memory_row(
    "managed-resident", 512 * MIB, "Client's resident memory per byte of a 512 MiB managed array", "×"
)
HOST_MEMORY = [
    _create_host_memory_row("managed-saxpy", 512 * MIB, "SAXPY on two managed arrays of 256 MiB", "µs", 1.02, 1.10),
    _create_host_memory_row("managed-histogram", 1024, "262,144 atomic adds into a managed histogram", "µs", 1.10, 1.5),
    _create_host_memory_row(
        "managed-update", 512 * MIB, "Update one word of 512 MiB of managed memory", "µs", 1.10, 2.3
    ),
    Row("cupy-managed", "arrays", "CuPy on its managed pool: a 2048² product and a read", "µs", 1.00, 1.15),
    Row("pinned-data-loader", "data_loader", "PyTorch DataLoader with pinned 6 MiB batches", "ms", 1.05, 1.05),
    _create_host_memory_row("managed-readback", 256 * MIB, "CPU reads 256 MiB of managed memory", RATE, 4, 4),
    _create_host_memory_row(
        "mapped-readback", 256 * MIB, "A kernel updates 256 MiB of mapped memory and the CPU reads it", RATE, 4, 4
    ),
    _create_host_memory_row("managed-round-trip", 32 * MIB, "CPU and GPU take turns on 32 MiB of managed memory", "ms"),
    *(row for rows in SCALING.values() for row in rows),
]

ROWS = {row.name: row for row in [*CALLS, *APPLICATIONS, *HELD_OUT, *HOST_MEMORY, MANAGED_RESIDENT]}

# One application for each call pattern, for the plot against latency.
LATENCY_ROWS = [
    ROWS[name]
    for name in ("lammps-lj", "jax-training", "cupy-stencil", "resnet-inference", "gpt2-decoding")
    + ("resnet-from-pinned", "graph-replay", "fft-and-svd")
]

COPIES = ("pinned-upload", "pinned-download", "pageable-upload", "pageable-download")
# The program `pinning` is `micro` with 8 GiB of pinned memory.
SWEEP = [
    Row(f"{copy} {size}", "pinning", f"{copy}, {size:,} B", RATE, size_bytes=size)
    for size in (4**power for power in range(1, 17))
    for copy in COPIES
]
THREADS = [
    Row(f"threads {count}", "micro", f"Ten launches and a read, shared among {count} thread{'s' * (count > 1)}", "µs")
    for count in (1, 2, 4, 8, 16)
]
# Pairs of rows, without and with that pinned memory.
PINNING = [
    (row, replace(row, name=f"{row.name} pinning", program="pinning"))
    for row in (
        *(ROWS[name] for name in ("launch-caller", "launch-sustained", "launch-sync")),
        Row("synchronise", "micro", "Synchronize", "µs"),
    )
]

# The size of each program's lease. Programs that run at once on one server must fit in 80 GiB.
LEASE_GIB = {
    "host_memory": 24,
    "data_loader": 4,
    "micro": 3,
    "patterns": 2,
    "pinning": 10,
    "torch": 28,
    "jax": 12,
    "arrays": 4,
    "lammps": 4,
    "cudasw": 16,
    "further": 8,
    "llm": 4,
}
