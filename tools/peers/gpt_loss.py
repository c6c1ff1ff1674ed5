"""Trains a small GPT on characters, with f32 and with the 8-bit wire, and prints its losses on held-out text as JSON.

Run it on every rank. The text is the language reference that comes with Python.
"""

import json
from pydoc_data.topics import topics

import gradsync
import torch
from gradsync.torch import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

STEPS, BATCH, CONTEXT = 600, 8, 64


def batch_of(text: torch.Tensor, count: int, random: torch.Generator) -> torch.Tensor:
    return text.unfold(0, CONTEXT, 1)[torch.randint(len(text) - CONTEXT, (count,), generator=random)]


def final_loss(group: gradsync.Group, seed: int, wire: torch.dtype | None) -> float:
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "replace")))
    training, held_out = text.split(len(text) * 9 // 10)
    torch.manual_seed(seed)
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": 128, "n_positions": CONTEXT, "n_embd": 96, "n_layer": 2, "n_head": 4}
    module = GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0))
    model = DistributedDataParallel(module, process_group=group, wire_dtype=wire)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS, cycle_momentum=False)
    random = torch.Generator().manual_seed(100 * seed + group.rank)
    for _ in range(STEPS):
        tokens = batch_of(training, BATCH, random)
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
    assert model.compare_replicas() is None
    with torch.no_grad():
        tokens = batch_of(held_out, 512, torch.Generator().manual_seed(0))
        return float(module(tokens, labels=tokens).loss)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with gradsync.init() as world:
        wires = {"f32": None, "int8": torch.int8}
        losses = {name: [final_loss(world, seed, wire) for seed in range(3)] for name, wire in wires.items()}
        if world.rank == 0:
            print(json.dumps(losses))
