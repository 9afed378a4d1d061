"""PyTorch on two devices: `copies` in one process, `reference` on one device, or a `nccl` or `gloo` rank."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

STEP_COUNT = 6
BATCH_SIZE = 64
# One element, enough for NCCL's flag-in-word protocol, and enough for its buffers to wrap several times.
REDUCED_SIZES = (1, 5_000, 2_000_000)


def create_model_and_data(device: str) -> tuple["torch.nn.Module", "torch.Tensor", "torch.Tensor"]:
    """Uses double precision, so that summation order barely affects the loss."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 512), torch.nn.ReLU()]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(512, 10)).double()
    inputs = torch.randn(STEP_COUNT, BATCH_SIZE, 256, dtype=torch.double)
    return model.to(device), inputs.to(device), inputs[..., :10].argmax(-1).to(device)


def train(model: "torch.nn.Module", inputs: "torch.Tensor", labels: "torch.Tensor") -> "torch.Tensor":
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    losses = []
    for batch, targets in zip(inputs, labels, strict=True):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch), targets)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def check_copies() -> dict[str, object]:
    assert torch.cuda.device_count() == 2
    uuids = {str(torch.cuda.get_device_properties(device).uuid) for device in (0, 1)}
    assert len(uuids) == 2
    values = torch.randn(2048, 2048).pin_memory()
    on_first = values.to("cuda:0", non_blocking=True)
    products = [on_first @ on_first, on_first.to("cuda:1", non_blocking=True) @ values.to("cuda:1", non_blocking=True)]
    assert torch.equal(products[0], products[1].to("cuda:0"))
    assert torch.equal(products[1].t()[::3].to("cuda:0").cpu(), products[0].t()[::3].cpu())

    # The first layers are on one device and the last on the other, so gradients are copied too.
    single_device, inputs, labels = create_model_and_data("cuda:0")
    split = create_model_and_data("cuda:0")[0]
    split[-1].to("cuda:1").register_forward_pre_hook(lambda _, arguments: arguments[0].to("cuda:1"))
    assert torch.equal(train(single_device, inputs, labels).cpu(), train(split, inputs, labels.to("cuda:1")).cpu())

    large = torch.arange(1 << 26, dtype=torch.int32, device="cuda:0")
    copy = large.to("cuda:1")
    torch.cuda.synchronize(1)
    start = time.perf_counter()
    copy.copy_(large)
    torch.cuda.synchronize(1)
    rate = large.nbytes / (time.perf_counter() - start) / 1e9
    assert torch.equal(copy.cpu(), large.cpu())
    return {"GB/s between devices": round(rate, 1)}


def run_rank(backend: str) -> dict[str, object] | None:
    local_rank = int(os.environ["LOCAL_RANK"])
    # NCCL refuses two ranks on one GPU, so the native ranks use Gloo.
    device = torch.device("cuda", local_rank if backend == "nccl" else 0)
    torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device)
    for size in REDUCED_SIZES:
        # Sparse values change few bytes of NCCL's buffers, which must still arrive before their flags.
        for stride in (1, 997):
            base = torch.arange(size, device="cuda") * (torch.arange(size, device="cuda") % stride == 0)
            total = base * (local_rank + 1) + stride
            dist.all_reduce(total)
            assert torch.equal(total, 3 * base + 2 * stride), f"all-reduce of {size}"
    model, inputs, labels = create_model_and_data("cuda")
    parallel = torch.nn.parallel.DistributedDataParallel(model, device_ids=[device])
    shard = inputs.chunk(2, dim=1)[local_rank], labels.chunk(2, dim=1)[local_rank]
    losses = train(parallel, *shard)
    dist.all_reduce(losses)
    mean_losses, start = (losses / 2).tolist(), time.perf_counter()
    train(parallel, *shard).tolist()
    result = {"losses": mean_losses, "ms per step": round(1e3 * (time.perf_counter() - start) / STEP_COUNT, 1)}
    dist.destroy_process_group()
    return result if local_rank == 0 else None


def run_reference() -> dict[str, object]:
    return {"losses": train(*create_model_and_data("cuda")).tolist()}


if __name__ == "__main__":
    name = sys.argv[1]
    if result := {"copies": check_copies, "reference": run_reference}.get(name, lambda: run_rank(name))():
        print(json.dumps(result), flush=True)
