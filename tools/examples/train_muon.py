"""Trains a small network with a sharded optimiser, and resumes it on any number of ranks. Run it under any launcher.

With the shard rule "whole_parameters" the optimiser is Muon, and with "elements" it is SGD with momentum. The optimiser
takes the buckets as they arrive, and forward waits for each layer's weights only when it needs them.
"""

import argparse
import hashlib
import itertools
from pathlib import Path

import gradsync
import numpy as np

WIDTHS = (16, 96, 64, 80, 4)
GLOBAL_BATCH = 120
PARAMETERS = [gradsync.Parameter(f"layer{i}", shape) for i, shape in enumerate(itertools.pairwise(WIDTHS))]


def orthogonalise(matrix: np.ndarray) -> np.ndarray:
    """Muon's Newton-Schulz iteration, which moves all singular values towards 1. It needs the whole matrix."""
    x = matrix / (np.linalg.norm(matrix) + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def shard_of(id: int, rule: str, world_size: int, rank: int) -> slice:
    """What `Reducer.shard` said in a job of that size, without a Reducer."""
    count = int(np.prod(PARAMETERS[id].shape))
    if rule == "elements":
        return gradsync.element_shard(count, world_size, rank)
    return slice(0, count if gradsync.parameter_owners(PARAMETERS, world_size)[id] == rank else 0)


class Trainer:
    def __init__(self, group: gradsync.Group, reducer: gradsync.Reducer, rule: str) -> None:
        self.group, self.reducer, self.rule = group, reducer, rule
        random = np.random.default_rng(0)
        self.teacher = random.normal(size=(WIDTHS[0], WIDTHS[-1])).astype(np.float32) / 4
        self.weights = [random.normal(0, p.shape[0] ** -0.5, p.shape).astype(np.float32) for p in PARAMETERS]
        # A rank has momenta for its own shards only.
        self.momenta = [np.zeros_like(weight.ravel()[reducer.shard(id)]) for id, weight in enumerate(self.weights)]
        self.gathers: list[gradsync.Work] = []
        self.steps = 0

    def step(self) -> float:
        batch = np.random.default_rng(self.steps).normal(size=(GLOBAL_BATCH, WIDTHS[0])).astype(np.float32)
        activations = [batch[self.group.rank :: self.group.size]]
        for id, weight in enumerate(self.weights):
            if self.gathers:
                self.gathers[id].wait()
            activations.append(np.tanh(activations[-1] @ weight))
        error = activations[-1] - np.tanh(activations[0] @ self.teacher)
        loss = np.array([np.square(error).sum() / GLOBAL_BATCH])

        self.reducer.begin()
        for id in reversed(range(len(PARAMETERS))):
            error = error * (1 - activations[id + 1] ** 2)
            np.from_dlpack(self.reducer.gradient(id))[:] = activations[id].T @ error / GLOBAL_BATCH
            self.reducer.mark_ready(id)
            error = error @ self.weights[id].T
        for bucket in self.reducer.buckets():
            for id, gradient in zip(bucket.parameters, bucket.gradients, strict=True):
                self.update(id, np.from_dlpack(gradient))
        self.reducer.finish()
        self.group.allreduce(loss)
        self.gathers = self.reducer.allgather_in_forward_order(self.weights)
        self.steps += 1
        return float(loss[0])

    def update(self, id: int, gradient: np.ndarray) -> None:
        own, momentum = self.reducer.shard(id), self.momenta[id]
        momentum[:] = 0.9 * momentum + gradient.ravel()[own]
        if self.rule == "elements":
            self.weights[id].ravel()[own] -= 0.05 * momentum
        elif momentum.size > 0:
            self.weights[id] -= 0.1 / (5 + self.steps) * orthogonalise(momentum.reshape(gradient.shape))

    def await_weights(self) -> None:
        for gather in self.gathers:
            gather.synchronize()

    def save(self, folder: Path) -> None:
        """Each rank writes its own momenta. Rank 0 writes the rest last, so a checkpoint with that file is complete."""
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / f"momenta-{self.steps}-{self.group.rank}.npz", *self.momenta)
        self.await_weights()
        self.group.barrier()
        if self.group.rank == 0:
            np.savez(folder / "new.npz", *self.weights, steps=self.steps, rule=self.rule, world_size=self.group.size)
            (folder / "new.npz").replace(folder / "model.npz")

    def resume(self, folder: Path) -> None:
        """The rule says which of the old ranks' files hold this rank's new shards, so the others are never read."""
        saved = np.load(folder / "model.npz")
        self.steps, old_size = int(saved["steps"]), int(saved["world_size"])
        for id, old_rank in itertools.product(range(len(PARAMETERS)), range(old_size)):
            old, new = shard_of(id, str(saved["rule"]), old_size, old_rank), self.reducer.shard(id)
            common = np.arange(max(old.start, new.start), min(old.stop, new.stop))
            if common.size > 0:
                momenta = np.load(folder / f"momenta-{self.steps}-{old_rank}.npz")
                self.momenta[id][common - new.start] = momenta[f"arr_{id}"][common - old.start]
        self.weights = [saved[f"arr_{id}"] for id in range(len(PARAMETERS))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rule", choices=("whole_parameters", "elements"), default="whole_parameters")
    parser.add_argument("--unsharded", action="store_true", help="let every rank do all of the optimiser's work")
    parser.add_argument("--steps", type=int, default=100, help="the step to stop before")
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, if it has one, and to save to")
    args = parser.parse_args()
    if args.unsharded and args.checkpoint:
        parser.error("the checkpoint is a sharded one")

    with (
        gradsync.init() as group,
        gradsync.Reducer(
            group,
            PARAMETERS,
            op="sum",
            deterministic=True,
            first_bucket_bytes=16384,
            sharded=not args.unsharded,
            shard_rule=args.rule,
            bucket_results=True,
        ) as reducer,
    ):
        trainer = Trainer(group, reducer, args.rule)
        if args.checkpoint and (args.checkpoint / "model.npz").exists():
            trainer.resume(args.checkpoint)
        losses = [trainer.step() for _ in range(trainer.steps, args.steps)]
        # Without a new step, saving would overwrite the files that other ranks are still resuming from.
        if args.checkpoint and losses:
            trainer.save(args.checkpoint)
        trainer.await_weights()
        assert group.compare_replicas(trainer.weights) is None
        if group.rank == 0 and losses:
            digest = hashlib.sha256(b"".join(weight.tobytes() for weight in trainer.weights)).hexdigest()[:16]
            print(f"{len(losses)} steps on {group.size} ranks: loss {losses[-1]:.6f}, weights {digest}")


if __name__ == "__main__":
    main()
