"""PyTorch's captured graphs and its data loader."""

import torch

from frameworks.tensors import expect_close, generate_random, hash_tensors


def check_graphs() -> str:
    torch.manual_seed(0)
    weights, inputs = generate_random(32, 32), generate_random(8, 32)
    source, result = torch.zeros(8, 32).pin_memory(), torch.zeros(8, 32).pin_memory()

    def run_step() -> torch.Tensor:
        inputs.copy_(source, non_blocking=True)
        outputs = torch.relu(inputs @ weights)
        result.copy_(outputs, non_blocking=True)
        return torch.nn.functional.dropout(outputs)

    # cuBLAS must be initialized on this stream before the capture.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
    with torch.cuda.graph(graph, stream=stream):
        dropped = run_step()
    results = []
    for round_index in range(4):
        source.copy_(torch.randn(8, 32) + round_index)
        graph.replay()
        torch.cuda.synchronize()
        expect_close(result, torch.relu(source @ weights.cpu()))
        results += [result.clone(), dropped.clone()]
    return hash_tensors(results)


def check_data_loader() -> str:
    # The workers are forked from a process that already uses CUDA.
    total = torch.zeros(1024, dtype=torch.int64, device="cuda")
    rows = torch.arange(96 * 1024).reshape(96, 1024)
    dataset = torch.utils.data.TensorDataset(rows)
    loader = torch.utils.data.DataLoader(dataset, batch_size=8, num_workers=2, pin_memory=True, timeout=15)
    batches = []
    for _ in range(2):
        for (batch,) in loader:
            assert batch.is_pinned()
            batches.append(batch.to("cuda", non_blocking=True))
            total += batches[-1].sum(0)
    assert torch.equal(total.cpu(), 2 * rows.sum(0))
    return hash_tensors(batches)
