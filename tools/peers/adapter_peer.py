"""What gradsync's wrapper and PyTorch's DDP each add to a training step of a real model. Run it under mpirun.

Copies of the model take steps in turn: bare, wrapped by gradsync, and under DDP (gloo) with and without bucket views.
Prints JSON: the median bare step, and the median of what each wrapper's step took beyond it, in ms on the slowest rank.
It also has the whole training steps a second of each, with SGD's update.
"""

import argparse
import copy
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import gradsync
import torch
import torch.distributed as dist
import torchvision
import transformers
from gradsync.torch import DistributedDataParallel

Loss = Callable[[torch.nn.Module], torch.Tensor]


# The batches are small, so that the noise of computing does not drown what is being measured.
def resnet18() -> tuple[torch.nn.Module, Loss]:
    images, labels = torch.randn(2, 3, 32, 32), torch.randint(1000, (2,))
    return torchvision.models.resnet18(), lambda model: torch.nn.functional.cross_entropy(model(images), labels)


def gpt2() -> tuple[torch.nn.Module, Loss]:
    config = transformers.GPT2Config(vocab_size=8192, n_embd=384, n_layer=6, n_head=6, bos_token_id=0, eos_token_id=0)
    tokens = torch.randint(config.vocab_size, (1, 16))
    return transformers.GPT2LMHeadModel(config), lambda model: model(tokens, labels=tokens).loss


def tiny() -> tuple[torch.nn.Module, Loss]:
    """2,000 parameters of at most 64 elements, so that only the cost for each parameter and module shows."""
    x = torch.randn(4, 8)
    return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(1000))), lambda model: model(x).sum()


def step_ms(model: torch.nn.Module, loss: Loss, set_to_none: bool, group: gradsync.Group) -> float:
    group.barrier()
    start = time.perf_counter()
    model.zero_grad(set_to_none)
    loss(model).backward()
    elapsed = torch.tensor([time.perf_counter() - start])
    group.allreduce(elapsed, op="max")
    return elapsed.item() * 1e3


def steps_per_second(model: torch.nn.Module, loss: Loss, group: gradsync.Group) -> float:
    """Times a run of whole training steps, with no barrier between them."""
    optimizer, steps = torch.optim.SGD(model.parameters(), lr=1e-6), 6
    for step in range(steps + 1):
        if step == 1:
            start = time.perf_counter()
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
    elapsed = torch.tensor([time.perf_counter() - start])
    group.allreduce(elapsed, op="max")
    return steps / elapsed.item()


def measure(module: torch.nn.Module, loss: Loss, steps: int, group: gradsync.Group) -> dict[str, float]:
    """`ddp_ms` is that of DDP's faster mode. The keys that end in `_kept` are for zero_grad(set_to_none=False)."""
    models = {
        "bare": module,
        "gradsync": DistributedDataParallel(copy.deepcopy(module), process_group=group),
        "copy": torch.nn.parallel.DistributedDataParallel(copy.deepcopy(module)),
        "view": torch.nn.parallel.DistributedDataParallel(copy.deepcopy(module), gradient_as_bucket_view=True),
    }
    report = {}
    for set_to_none, suffix in ((True, ""), (False, "_kept")):
        rounds = [{n: step_ms(m, loss, set_to_none, group) for n, m in models.items()} for _ in range(steps + 3)][3:]
        added = {name: statistics.median(times[name] - times["bare"] for times in rounds) for name in models}
        report[f"bare_ms{suffix}"] = statistics.median(times["bare"] for times in rounds)
        report[f"gradsync_ms{suffix}"] = added["gradsync"]
        report[f"ddp_ms{suffix}"] = min(added["copy"], added["view"])
    rounds = [{n: steps_per_second(m, loss, group) for n, m in models.items()} for _ in range(5)]
    rates = {name: statistics.median(one[name] for one in rounds) for name in models}
    return report | {
        "bare_rate": rates["bare"],
        "gradsync_rate": rates["gradsync"],
        "ddp_rate": max(rates["copy"], rates["view"]),
    }


def main() -> None:
    makers = {"resnet18": resnet18, "gpt2": gpt2, "tiny": tiny}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=makers)
    parser.add_argument("--steps", type=int, default=25)
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with gradsync.init() as group, tempfile.TemporaryDirectory() as folder:
        path = torch.tensor(list(folder.encode()), dtype=torch.uint8)
        group.broadcast(path)
        store = f"file://{bytes(path.tolist()).decode()}/store"
        dist.init_process_group("gloo", store, rank=group.rank, world_size=group.size)
        report = measure(*makers[args.model](), args.steps, group)
        dist.destroy_process_group()
        group.barrier()
        if group.rank == 0:
            print(json.dumps(report))


if __name__ == "__main__":
    main()
