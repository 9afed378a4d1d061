"""Held-out programs. Do not tune the product on them, or they stop measuring how well it generalizes."""

# mypy: disable-error-code="import-not-found, import-untyped"

import numpy
import torch

from timing import Workload, repeat_action, serve_timings

GPU = torch.device("cuda")


def prepare_policy_gradient() -> Workload:
    """Trains on CartPole. The CPU simulates and the GPU selects actions, so each step is a round trip."""
    carts, horizon = 256, 32
    torch.manual_seed(0)
    generator = numpy.random.default_rng(0)
    layers = (torch.nn.Linear(4, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256), torch.nn.Tanh())
    policy = torch.nn.Sequential(*layers, torch.nn.Linear(256, 2)).to(GPU)
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-4)

    def run_episode() -> None:
        state = generator.uniform(-0.05, 0.05, (carts, 4))
        likelihoods, rewards = [], []
        for _ in range(horizon):
            choice = torch.distributions.Categorical(logits=policy(torch.tensor(state, dtype=torch.float32).to(GPU)))
            action = choice.sample()
            likelihoods.append(choice.log_prob(action))
            push, angle = 20.0 * action.cpu().numpy() - 10, state[:, 2]
            turn = 15 * numpy.sin(angle) - 1.5 * numpy.cos(angle) * push
            state = state + 0.02 * numpy.stack([state[:, 1], push, state[:, 3], turn], axis=1)
            rewards.append(numpy.abs(state[:, 2]) < 0.2)
        returns = torch.tensor(numpy.array(rewards), dtype=torch.float32).to(GPU).flip(0).cumsum(0).flip(0)
        optimizer.zero_grad()
        (torch.stack(likelihoods) * (returns.mean(1, keepdim=True) - returns)).mean().backward()
        optimizer.step()

    return repeat_action(run_episode, 5, torch.cuda.synchronize, operations_per_action=horizon)


def prepare_lstm_training() -> Workload:
    """Classifies texts of varying length from a data loader, clips the gradients, and logs each step's loss."""
    batch, steps, longest, words = 64, 16, 120, 20000
    torch.manual_seed(0)
    texts, lengths = torch.randint(words, (batch * steps, longest)), torch.randint(10, longest + 1, (batch * steps,))
    data = torch.utils.data.TensorDataset(texts, lengths, texts[:, 0] % 5)
    loader = torch.utils.data.DataLoader(data, batch_size=batch, pin_memory=True)
    embedding, head = torch.nn.Embedding(words, 256), torch.nn.Linear(512, 5)
    lstm = torch.nn.LSTM(256, 512, num_layers=2, batch_first=True)
    model = torch.nn.ModuleList([embedding, lstm, head]).to(GPU)
    optimizer = torch.optim.Adam(model.parameters())

    def run_epoch() -> None:
        for token_ids, length, label in loader:
            vectors = embedding(token_ids.to(GPU, non_blocking=True))
            packed = torch.nn.utils.rnn.pack_padded_sequence(vectors, length, batch_first=True, enforce_sorted=False)
            _, (hidden, _) = lstm(packed)
            loss = torch.nn.functional.cross_entropy(head(hidden[-1]), label.to(GPU, non_blocking=True))
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            loss.item()

    return repeat_action(run_epoch, 1, torch.cuda.synchronize, operations_per_action=steps)


def prepare_sparse_solver() -> Workload:
    """Conjugate gradients on a Poisson problem through CuPy and cuSPARSE, testing the residual at each iteration."""
    import cupy
    import cupyx.scipy.sparse
    import scipy.sparse

    side, iterations = 1000, 300
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(side, side))
    matrix = cupyx.scipy.sparse.csr_matrix(scipy.sparse.csr_matrix(scipy.sparse.kronsum(line, line)))
    load = cupy.asarray(numpy.random.default_rng(0).standard_normal(side * side))

    def run_solver() -> None:
        solution, residual, direction = cupy.zeros_like(load), load.copy(), load.copy()
        square = float(residual @ residual)
        for _ in range(iterations):
            image = matrix @ direction
            length = square / (direction @ image)
            solution += length * direction
            residual -= length * image
            square, before = float(residual @ residual), square
            direction = residual + square / before * direction
        solution.get()

    return run_solver, iterations


def prepare_video_filter() -> Workload:
    """Denoises 720p frames one at a time, from NumPy and back to it."""
    torch.manual_seed(0)
    frames = numpy.random.default_rng(0).integers(256, size=(24, 720, 1280, 3), dtype=numpy.uint8)
    shapes = [(3, 32), (32, 32), (32, 32), (32, 3)]
    layers = [layer for shape in shapes for layer in (torch.nn.Conv2d(*shape, 3, padding=1), torch.nn.ReLU())]
    noise = torch.nn.Sequential(*layers[:-1]).requires_grad_(False).half().to(GPU)
    cleaned = numpy.empty_like(frames)

    def filter_frames() -> None:
        for index, frame in enumerate(frames):
            image = torch.from_numpy(frame).to(GPU).permute(2, 0, 1)[None].half() / 255
            image = (image - noise(image)).clamp(0, 1) * 255
            cleaned[index] = image[0].permute(1, 2, 0).byte().contiguous().cpu().numpy()

    return repeat_action(filter_frames, 2, torch.cuda.synchronize, operations_per_action=len(frames))


def prepare_k_means() -> Workload:
    """Lloyd's algorithm in CuPy, reading how far the centres moved at each iteration."""
    import cupy

    clusters, iterations = 64, 100
    points = cupy.asarray(numpy.random.default_rng(0).standard_normal((200_000, 32), dtype=numpy.float32))

    def fit_centres() -> None:
        centres = points[:clusters]
        for _ in range(iterations):
            nearest = ((centres * centres).sum(1) - 2 * (points @ centres.T)).argmin(1)
            members = (nearest[:, None] == cupy.arange(clusters)).astype(cupy.float32)
            centres, before = members.T @ points / cupy.maximum(members.sum(0), 1)[:, None], centres
            float(abs(centres - before).max())

    return fit_centres, iterations


def prepare_graph_training() -> Workload:
    """Classifies a random graph's nodes by passing messages. Masks drop edges, so sizes are read back at each step."""
    nodes, edges, width = 20_000, 200_000, 128
    torch.manual_seed(0)
    ends, features = torch.randint(nodes, (2, edges), device=GPU), torch.randn(nodes, width, device=GPU)
    labels, known = torch.randint(width, (nodes,), device=GPU), torch.rand(nodes, device=GPU) < 0.1
    layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(3)).to(GPU)
    optimizer = torch.optim.Adam(layers.parameters())

    def step() -> None:
        sources, targets = ends[:, torch.rand(edges, device=GPU) < 0.8]
        hidden = features
        for layer in layers:
            hidden = layer(hidden.index_add(0, targets, hidden.index_select(0, sources), alpha=0.1).relu())
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(hidden[known], labels[known]).backward()
        optimizer.step()

    return repeat_action(step, 50, torch.cuda.synchronize)


if __name__ == "__main__":
    serve_timings(
        prepare_policy_gradient,
        prepare_lstm_training,
        prepare_sparse_solver,
        prepare_video_filter,
        prepare_k_means,
        prepare_graph_training,
    )
