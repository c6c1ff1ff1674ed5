"""Trains a small network in a job that outlives its ranks. Kill any of them, and it ends with the same weights.

gradsync run -n 3 --restarts 10 python train_elastic.py
"""

import hashlib

import gradsync.torch
import torch
from torch import nn

STEPS = 300


def load_batch(number: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(number))
    return inputs, inputs[:, :4].argmax(1)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    net = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    job = gradsync.torch.ElasticJob(options=gradsync.GroupOptions(timeout=30))
    model = job.register(net, optimizer, scheduler, deterministic=True)
    for turn in job.steps(STEPS):
        with turn:
            inputs, labels = load_batch(turn.batch)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            scheduler.step()
    if job.reports:
        state = b"".join(tensor.numpy().tobytes() for tensor in net.state_dict().values())
        print("the weights have the hash", hashlib.sha256(state).hexdigest()[:16])


if __name__ == "__main__":
    main()
