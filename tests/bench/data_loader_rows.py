"""The DataLoader row. It is separate from the other PyTorch rows so that their pinned memory cannot affect it."""

import torch

from timing import Workload, repeat_action, serve_timings

BATCH_COUNT, BATCH_SIZE = 16, 32


def prepare_pinned_data_loader() -> Workload:
    """One operation is an epoch of 6 MiB batches."""
    dataset = torch.utils.data.TensorDataset(torch.randn(BATCH_COUNT * BATCH_SIZE, 3, 128, 128))
    loader = torch.utils.data.DataLoader(dataset, batch_size=BATCH_SIZE, pin_memory=True)

    def run_epoch() -> None:
        for (batch,) in loader:
            batch.cuda(non_blocking=True).abs().mean()

    return repeat_action(run_epoch, 2, torch.cuda.synchronize)


if __name__ == "__main__":
    serve_timings(prepare_pinned_data_loader)
