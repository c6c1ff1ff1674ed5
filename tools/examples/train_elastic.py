"""Trains a small network in a job that outlives its ranks. Kill any of them, and it ends with the same weights.

It leaves a checkpoint in the current folder, from which the next run resumes.

gradsync run -n 3 --restarts 10 python train_elastic.py
"""

import hashlib
from pathlib import Path
from typing import Any

import gradsync.torch
import torch
from torch import nn

STEPS = 300
CHECKPOINT = Path("elastic.pt")


def load_batch(number: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(number))
    return inputs, inputs[:, :4].argmax(1)


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    net = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    parts: tuple[Any, ...] = net, optimizer, scheduler
    first_step = first_batch = 0
    if CHECKPOINT.exists():
        (first_step, first_batch), states = torch.load(CHECKPOINT)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    options = gradsync.GroupOptions(timeout=30)
    job = gradsync.torch.ElasticJob(options=options, first_step=first_step, first_batch=first_batch)
    model = job.register(net, optimizer, scheduler, deterministic=True)
    for turn in job.steps(STEPS):
        with turn:
            inputs, labels = load_batch(turn.batch)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            scheduler.step()
        if turn.rank == 0 and turn.step % 100 == 50 and job.progress is not None:
            torch.save((job.progress, [part.state_dict() for part in parts]), unfinished := CHECKPOINT.with_suffix(""))
            unfinished.rename(CHECKPOINT)
    if job.reports:
        weights = b"".join(tensor.numpy().tobytes() for tensor in net.state_dict().values())
        print("the weights have the hash", hashlib.sha256(weights).hexdigest()[:16])


if __name__ == "__main__":
    main()
