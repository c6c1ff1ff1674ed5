"""Fits a Lightning module with automatic optimisation, and one with manual. usage: lightning_modules.py FOLDER"""

import sys
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

folder = Path(sys.argv[1])


class Automatic(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 2048, bias=False), nn.BatchNorm1d(2048), nn.Tanh(), nn.Linear(2048, 8))
        self.losses: list[float] = []

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor | None:
        loss = (self.net(batch[0]) - batch[0].sin()).square().mean()
        self.losses.append(loss.item())
        self.wrapper_from = type(self.trainer.model).__module__
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("validation", self.net(batch[0]).square().mean(), sync_dist=True)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.net.parameters(), 0.002, momentum=0.9)


class Manual(Automatic):
    """A GAN, whose critic takes a step for every second batch."""

    def __init__(self) -> None:
        super().__init__()
        self.critic = nn.Linear(8, 1)
        self.automatic_optimization = False

    def training_step(self, batch: list[torch.Tensor]) -> None:
        generator, critic = self.optimizers()
        with generator.toggle_model():
            self.manual_backward(loss := self.critic(self.net(batch[0])).square().mean())
            generator.step()
            generator.zero_grad()
        self.losses.append(loss.item())
        steps = len(self.losses) % 2 == 0
        with critic.toggle_model(sync_grad=steps):
            self.manual_backward((self.critic(batch[0]) - self.critic(self.net(batch[0]).detach()) - 1).square().mean())
            if steps:
                critic.step()
                critic.zero_grad()
        self.wrapper_from = type(self.trainer.model).__module__

    def configure_optimizers(self) -> Any:
        return [super().configure_optimizers(), torch.optim.SGD(self.critic.parameters(), 0.05)]


results = {}
for kind, options in (
    (Automatic, {"strategy": "ddp", "accumulate_grad_batches": 2, "gradient_clip_val": 1}),
    (Manual, {"strategy": "ddp_find_unused_parameters_true"}),
):
    lightning.seed_everything(0, verbose=False)
    loader, module = DataLoader(TensorDataset(torch.randn(64, 8)), 4, shuffle=True), kind()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, **quiet, **options)
    trainer.fit(module, loader, DataLoader(loader.dataset, 16))
    trainer.save_checkpoint(folder / "last.ckpt")
    weights = torch.load(folder / "last.ckpt", weights_only=False)["state_dict"]
    results[kind.__name__] = (
        module.all_gather(torch.tensor(module.losses)),
        trainer.callback_metrics["validation"],
        weights,
    )

if trainer.is_global_zero:
    torch.save(results, folder / "results.pt")
    print("ran on", module.wrapper_from, torch.distributed.get_backend())
