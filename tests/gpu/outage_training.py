"""The program that `outage.py` runs: trains ResNet-50, and prints each step's loss and then a hash of the weights."""

import os

import torch

import models
from workloads import summarize_training, upload_pinned

STEP_COUNT = 40

if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    trainer, losses = models.ResnetTrainer(), []
    for _ in range(STEP_COUNT):
        losses.append(trainer.step(*map(upload_pinned, models.generate_images(16))))
        print(losses[-1].item().hex(), flush=True)
    print(summarize_training(losses, trainer.model))
