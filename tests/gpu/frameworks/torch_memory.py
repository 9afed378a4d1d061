"""The parts of PyTorch that map device memory themselves."""

import os

# These are read as PyTorch and NCCL start.
os.environ.update(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True", NCCL_SOCKET_IFNAME="lo", NCCL_DEBUG="WARN")

import torch
import torch.distributed

from frameworks.tensors import generate_random, hash_tensors


def check_expandable_segments() -> str:
    sums = []
    for round_index in range(3):
        lengths = [(3 + round_index + index) << 20 for index in range(4)]
        blocks = [torch.arange(length, device="cuda") for length in lengths]
        assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        # This unmaps a hole, which the next round maps again.
        del blocks[1], lengths[1]
        torch.cuda.empty_cache()
        for block, length in zip(blocks, lengths, strict=True):
            sums.append(block.sum())
            assert sums[-1].item() == length * (length - 1) // 2
        # One copy, across several mappings.
        assert torch.equal(blocks[0].cpu(), torch.arange(lengths[0]))
    return hash_tensors(sums)


def check_nccl() -> str:
    distributed = torch.distributed
    device = torch.device("cuda", 0)
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1, device_id=device)
    values, gathered = generate_random(4096), torch.zeros(4096, device=device)
    distributed.all_reduce(values)
    # With one rank, only an average launches a kernel.
    distributed.all_reduce(values, distributed.ReduceOp.AVG)
    distributed.all_gather_into_tensor(gathered, values)
    assert torch.equal(gathered, generate_random(4096))
    distributed.destroy_process_group()
    return hash_tensors([gathered])
