"""The manual's PyTorch example in full. Run it with `torchrun --nproc-per-node 2`, or under any other launcher."""

import gradsync
import torch
from gradsync.torch import DistributedDataParallel

device = torch.device(gradsync.local_device())  # this rank's GPU, or else the CPU
model = DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
group = model.group
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, fused=device.type == "cuda")  # fused: no wait on the host

torch.manual_seed(group.rank)  # each rank has data of its own
for _ in range(100):
    x = torch.randn(32, 4, device=device)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()  # the gradients are averaged by the time it returns
    optimizer.step()

mean_loss = loss.detach()
group.allreduce(mean_loss, "mean")
if group.rank == 0:
    print(f"{group.size} ranks over {group.backend}: loss {mean_loss.item():.2g}")
assert model.compare_replicas() is None and mean_loss < 1e-6
