"""One rank of a PyTorch job that outlives its ranks, on gradsync or on torchft. It logs each step until it is ended."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
from torch import nn

LIGHTHOUSE = "127.0.0.1:29510"


def loss_on_batch(model: nn.Module) -> torch.Tensor:
    return nn.functional.cross_entropy(model(torch.randn(128, 784)), torch.randint(10, (128,)))


def train_on_batch(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss_on_batch(model).backward()
    optimizer.step()


def on_gradsync(net: nn.Module, optimizer: torch.optim.Optimizer, mode: str) -> Iterator[tuple[int, int]]:
    """Yield the number and the world size of each step that has been applied."""
    import gradsync.torch

    if mode == "plain":
        model = gradsync.torch.DistributedDataParallel(net)
        for step in range(1 << 60):
            train_on_batch(model, optimizer)
            yield step, model.group.size
    job = gradsync.torch.ElasticJob(recovery="shrink" if mode == "shrink" else "replace")
    model = job.register(net, optimizer)
    for turn in job.steps(1 << 60):
        with turn:
            train_on_batch(model, optimizer)
            yield turn.step, turn.size


def on_torchft(net: nn.Module, optimizer: torch.optim.Optimizer, _mode: str) -> Iterator[tuple[int, int]]:
    import torchft

    def load(state: dict) -> None:
        net.load_state_dict(state["net"])
        optimizer.load_state_dict(state["optimizer"])

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=5)),
        load,
        lambda: {"net": net.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        timeout=timedelta(seconds=10),
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://{LIGHTHOUSE}",
        replica_id=os.environ["RANK"],
    )
    # In torchft 0.2.0 the hook of its DistributedDataParallel raises when a peer dies, so this reduces one flat tensor.
    sizes = [parameter.numel() for parameter in net.parameters()]
    flat = torch.zeros(sum(sizes))
    for parameter, part in zip(net.parameters(), flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    while True:
        step = manager.current_step()
        manager.start_quorum()
        flat.zero_()
        loss_on_batch(net).backward()
        manager.allreduce(flat).wait()
        if manager.should_commit():
            optimizer.step()
        if manager.current_step() > step:
            yield manager.current_step() - 1, manager.num_participants()


def main() -> int:
    if sys.argv[1] == "--with-lighthouse":
        from torchft.coordination import LighthouseServer

        _server = LighthouseServer(bind=LIGHTHOUSE, min_replicas=1, join_timeout_ms=100)
        return subprocess.run(sys.argv[2:], check=False).returncode
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["plain", "replace", "shrink", "torchft"])
    parser.add_argument("log")
    args = parser.parse_args()
    torch.set_num_threads(1)
    net = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
    steps: Callable[..., Iterator[tuple[int, int]]] = on_torchft if args.mode == "torchft" else on_gradsync
    with open(args.log, "a", buffering=1) as log:
        for step, size in steps(net, torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9), args.mode):
            log.write(f"{time.monotonic()} {os.getpid()} {step} {size}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
