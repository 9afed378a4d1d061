"""The PyTorch workloads of `compare.py`. Each returns a hash of everything that it computed."""

import os

import torch

import models
from frameworks.tensors import hash_tensors
from models import GPU
from serve import serve_requests

STEP_COUNT = 3


def upload_pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Like a data loader, copies through a pinned buffer that is released while the copy may still be queued."""
    return tensor.pin_memory().to(GPU, non_blocking=True)


def summarize_training(losses: list[torch.Tensor], model: torch.nn.Module) -> str:
    digest = hash_tensors([*losses, *model.state_dict().values()])
    return f"{digest} loss {losses[0].item():.3f} to {losses[-1].item():.3f}"


def run_matmul() -> str:
    torch.manual_seed(0)
    results = []
    for rows, inner, columns in ((2048, 2048, 2048), (1, 768, 3072), (257, 1023, 129)):
        left = torch.randn(rows, inner).bfloat16().to(GPU)
        right = torch.randn(inner, columns).bfloat16().to(GPU)
        # With a bias, PyTorch goes through cuBLASLt.
        results += [left @ right, torch.nn.functional.linear(left, right.T.contiguous(), right[0])]
    return hash_tensors(results)


def run_resnet_inference() -> str:
    model = models.create_resnet50().eval()
    with torch.inference_mode():
        return hash_tensors([model(upload_pinned(models.generate_images(batch_size)[0])) for batch_size in (1, 8)])


def run_resnet_training() -> str:
    trainer = models.ResnetTrainer()
    return summarize_training(
        [trainer.step(*map(upload_pinned, models.generate_images(16))) for _ in range(STEP_COUNT)], trainer.model
    )


def run_gpt2_decoding() -> str:
    model = models.create_gpt2().eval()
    token_ids, logits = models.decode_tokens(model, models.generate_tokens(1, 16).to(GPU), 24)
    return hash_tensors([token_ids, *logits])


def run_gpt2_training() -> str:
    trainer = models.Gpt2Trainer()
    return summarize_training(
        [trainer.step(upload_pinned(models.generate_tokens(2, 256))) for _ in range(STEP_COUNT)], trainer.model
    )


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    workloads = (run_matmul, run_resnet_inference, run_resnet_training, run_gpt2_decoding, run_gpt2_training)
    serve_requests({workload.__name__.removeprefix("run_").replace("_", "-"): workload for workload in workloads})
