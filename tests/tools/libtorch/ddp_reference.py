"""Trains the CNN of tools/examples/libtorch with PyTorch's DDP on Gloo, as one rank.

The arguments are checkpoints of the C++ programs. Rank 0 prints the largest difference between the first and its own
weights and buffers, and then that between the second and the third.
"""

import os
import pickle
import sys
import zipfile
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, max_pool2d


class Cnn(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = torch.nn.Conv2d(1, 8, 3)
        self.norm = torch.nn.BatchNorm2d(8)
        self.conv2 = torch.nn.Conv2d(8, 16, 3)
        self.classify = torch.nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = max_pool2d(self.norm(self.conv1(images)).relu(), 2)
        return self.classify(max_pool2d(self.conv2(features).relu(), 2).flatten(1))


class Checkpoint(pickle.Unpickler):
    """Reads what `torch::save` writes, a pickled tree of modules in a zip file, which `torch.load` rejects."""

    def __init__(self, path: str) -> None:
        (self.folder,) = zipfile.Path(path).iterdir()
        super().__init__((self.folder / "data.pkl").open("rb"))

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("__torch__"):
            return type(name, (), {})
        if name == "_rebuild_tensor_v2":
            return lambda storage, offset, shape, strides, *_: storage.as_strided(shape, strides, offset)
        return {"FloatStorage": torch.float32, "LongStorage": torch.int64, "OrderedDict": dict}[name]

    def persistent_load(self, storage: tuple[Any, ...]) -> torch.Tensor:
        _, dtype, key, *_ = storage
        return torch.frombuffer(bytearray((self.folder / "data" / key).read_bytes()), dtype=dtype)

    def state_dict(self) -> dict[str, torch.Tensor]:
        layers = vars(self.load())
        return {f"{layer}.{name}": tensor for layer in layers for name, tensor in vars(layers[layer]).items()}


def train() -> dict[str, torch.Tensor]:
    # Both languages use one generator, so the same calls in the same order give the same data and initial weights.
    torch.manual_seed(0)
    labels = torch.randint(10, (2048,))
    images = torch.randn(10, 1, 16, 16)[labels] + torch.randn(2048, 1, 16, 16)
    model = torch.nn.parallel.DistributedDataParallel(Cnn())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(3):
        for batch in torch.randperm(2048).split(64):
            rows = batch[dist.get_rank() :: dist.get_world_size()]
            optimizer.zero_grad()
            cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
    return model.module.state_dict()


def largest_difference(a: Mapping[str, torch.Tensor], b: Mapping[str, torch.Tensor]) -> float:
    assert a.keys() == b.keys(), (a.keys(), b.keys())
    return torch.cat([(a[name] - b[name]).flatten().double() for name in a]).abs().max().item()


if __name__ == "__main__":
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}.store", rank=rank, world_size=size)
    trained = train()
    if dist.get_rank() == 0:
        first, second, third = (Checkpoint(path).state_dict() for path in sys.argv[1:])
        print(largest_difference(first, trained), largest_difference(second, third))
    dist.barrier()
    dist.destroy_process_group()
