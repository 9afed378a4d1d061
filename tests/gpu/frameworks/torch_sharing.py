"""Device tensors and events that two processes share."""

from multiprocessing.connection import Connection

import torch
import torch.multiprocessing

from frameworks.tensors import hash_tensors

ROUND_COUNT = 3
# Long enough that the other process would run first if it did not wait for the event.
DELAY_CYCLES = 40_000_000


def update_after_peer(
    values: torch.Tensor, factor: int, peer_event: torch.cuda.Event, own_event: torch.cuda.Event
) -> None:
    peer_event.wait()
    torch.cuda._sleep(DELAY_CYCLES)
    values.mul_(factor).add_(1)
    own_event.record()


def create_recorded_event() -> torch.cuda.Event:
    event = torch.cuda.Event(interprocess=True)
    event.record()
    return event


def run_child(pipe: Connection) -> None:
    own_event = create_recorded_event()
    values, peer_event = pipe.recv()
    pipe.send(own_event)
    while pipe.recv():
        update_after_peer(values, 3, peer_event, own_event)
        pipe.send(True)
    torch.cuda.synchronize()


def check_tensors_and_events() -> str:
    context = torch.multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    child = context.Process(target=run_child, args=(child_pipe,), daemon=True)
    child.start()
    # Closed so that a read fails if the child exits.
    child_pipe.close()
    expected = torch.arange(5000)
    values, own_event = expected.cuda(), create_recorded_event()
    pipe.send((values, own_event))
    peer_event = pipe.recv()
    for _ in range(ROUND_COUNT):
        update_after_peer(values, 2, peer_event, own_event)
        pipe.send(True)
        pipe.recv()
        expected = (expected * 2 + 1) * 3 + 1
    peer_event.synchronize()
    assert torch.equal(values.cpu(), expected)
    del peer_event
    pipe.send(False)
    child.join()
    assert child.exitcode == 0
    return hash_tensors([values])
