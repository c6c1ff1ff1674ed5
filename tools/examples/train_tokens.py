"""Shows what PyTorch's DDP lacks: a mean weighted by tokens, a batch that one rank abandons, and a free global norm.

Run it with `torchrun --nproc-per-node 2`, or under any other launcher.
"""

import gradsync
import torch
from gradsync.torch import DistributedDataParallel

device = torch.device(gradsync.local_device())
net = torch.nn.Sequential(torch.nn.Embedding(10, 32), torch.nn.Linear(32, 10)).to(device)
model = DistributedDataParallel(net, step_agreement=True, compute_norm=True, wire_dtype=torch.int8)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, fused=device.type == "cuda")
rank, skipped = model.group.rank, torch.zeros((), device=device)


def loss_of(tokens: torch.Tensor) -> torch.Tensor:
    """The mean loss of predicting that each digit is followed by the next. A long batch pretends not to fit."""
    if len(tokens) > 100:
        raise torch.cuda.OutOfMemoryError
    return torch.nn.functional.cross_entropy(model(tokens), (tokens + 1) % 10)


torch.manual_seed(rank)
lengths = [1000 if step == 7 and rank == 0 else 10 + 40 * (rank % 2) for step in range(60 + 5 * rank)]
batches = [torch.randint(10, (length,), device=device) for length in lengths]

with model.join():  # ranks may have different numbers of batches
    for tokens in batches:
        optimizer.zero_grad()
        model.set_weight(len(tokens))  # every token counts the same, whichever rank has it
        try:
            loss_of(tokens).backward()
        except torch.cuda.OutOfMemoryError:
            model.abandon()  # all ranks skip this step
        model.clip_grad_norm_(1.0)  # by the norm that came with the reduction
        optimizer.step()  # does nothing in a step that is skipped
        skipped += model.skip_flag

loss = loss_of(torch.arange(10, device=device)).item()
if rank == 0:
    print(f"loss {loss:.2g}, with {skipped.item():g} step skipped")
assert model.compare_replicas() is None and loss < 0.01
