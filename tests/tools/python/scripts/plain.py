"""An ordinary DDP script, which knows nothing of gradsync. usage: plain.py FOLDER

It trains with a sampler, saves a checkpoint and resumes from it, and then trains with ZeroRedundancyOptimizer.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

folder, on_gpu = Path(sys.argv[1]), torch.cuda.is_available()
device = torch.device(f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
    torch.backends.cudnn.deterministic = True
dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(0)
dataset = TensorDataset(torch.randn(96, 1, 8, 8), torch.randint(4, (96,)))
sampler = DistributedSampler(dataset)
losses: list[float] = []


def build() -> DDP:
    torch.manual_seed(dist.get_rank())
    net = nn.Sequential(
        nn.Conv2d(1, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(576, 32)
    )
    if on_gpu:
        net = nn.SyncBatchNorm.convert_sync_batchnorm(net)
    return DDP(net.to(device), device_ids=[device.index] if on_gpu else None)


def train(model: DDP, optimizer: torch.optim.Optimizer, epoch: int) -> None:
    sampler.set_epoch(epoch)
    for images, labels in DataLoader(dataset, 8, sampler=sampler):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        dist.all_reduce(loss)
        losses.append(loss.item() / dist.get_world_size())


model = build()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
train(model, optimizer, 0)
if dist.get_rank() == 0:
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "checkpoint.pt")
dist.barrier()

model = build()
optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
checkpoint = torch.load(folder / "checkpoint.pt", map_location=device)
model.load_state_dict(checkpoint["model"])
optimizer.load_state_dict(checkpoint["optimizer"])
train(model, optimizer, 1)

sharded = build()
zero = ZeroRedundancyOptimizer(sharded.parameters(), torch.optim.SGD, lr=0.05, momentum=0.9)
train(sharded, zero, 0)
zero.consolidate_state_dict()

all_losses: list[object] = [None] * dist.get_world_size()
dist.all_gather_object(all_losses, losses)
if dist.get_rank() == 0:
    results = {"losses": all_losses, "resumed": model.state_dict(), "checkpoint": checkpoint["model"]}
    results |= {"zero": sharded.state_dict(), "zero's state": zero.state_dict()["state"]}
    torch.save(results, folder / "results.pt")
    print("ran on", type(model).__module__, dist.get_backend())
dist.destroy_process_group()
