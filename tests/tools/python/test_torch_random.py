"""Seeded programs, each run with the wrapper and with a reference. Every rank runs this, under mpirun.

A seed chooses a model, hooks, the calls of each step and the options. The reference is PyTorch's DDP on Gloo. For calls
that DDP rejects or leaves local, it is the bare module with an allreduce after each backward pass.

SEEDS=FIRST:END,FIRST:END runs other seeds.
"""

import contextlib
import dataclasses
import os
import random
import types
import unittest
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from gradsync.torch import _slot
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_ranks import GROUP, OLDEST_TORCH, RANK, setUpModule, wrap  # noqa: F401

WIDTH, STEPS = 8, 5


class Convolution(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 3, padding=1)

    def forward(self, x):
        return super().forward(x.reshape(-1, 2, 2, 2)).flatten(1)


class Table(nn.Embedding):
    def __init__(self):
        super().__init__(5, WIDTH)

    def forward(self, x):
        return x + super().forward(torch.randint(5, (len(x),)))


class Unusual(nn.Module):
    """A scalar, a transposed weight, an f32 weight among f64 ones, and buffers that are replaced or are not numbers."""

    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.randn(()))
        self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).t())
        self.narrow = nn.Parameter(torch.randn(WIDTH, dtype=torch.float32))
        self.register_buffer("mask", torch.rand(WIDTH) < 0.8)
        self.register_buffer("total", torch.randn(()))

    def forward(self, x):
        self.total = self.total + x.detach().mean()
        return (x @ self.transposed * self.scalar + self.narrow.to(x.dtype)) * self.mask.clone()


LAYERS = {
    "linear": lambda: nn.Linear(WIDTH, WIDTH),
    "convolution": Convolution,
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "table": Table,
    "unusual": Unusual,
}


@dataclasses.dataclass
class Record:
    heads: tuple


class Slotted:
    __slots__ = ("heads",)

    def __init__(self, heads):
        self.heads = heads


# How the module packs its two outputs, and how the caller unpacks them. DDP can look only into the first three.
OUTPUTS = {
    "tuple": (tuple, tuple),
    "dict": (lambda heads: {"heads": list(heads)}, lambda output: output["heads"]),
    "dataclass": (Record, lambda output: output.heads),
    "object": (lambda heads: types.SimpleNamespace(heads=heads), lambda output: output.heads),
    "slots": (Slotted, lambda output: output.heads),
    "closure": (lambda heads: lambda: heads, lambda output: output()),
}


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(LAYERS[kind]() for kind in program.layers)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        if program.tied:
            self.heads[0].weight = self.first.weight
        if program.frozen:
            self.layers[0].requires_grad_(False)
        if program.ignored:
            self._ddp_params_and_buffers_to_ignore = ["heads.1.bias"]

    def forward(self, x, skipped=(), between=None, inside=None):
        x = self.first(x)
        for index, layer in enumerate(self.layers):
            if index not in skipped:
                recomputed = index == 1 and self.program.reentrant is not None and torch.is_grad_enabled()
                x = (checkpoint(layer, x, use_reentrant=self.program.reentrant) if recomputed else layer(x)).tanh()
        x = between(x) if between else x
        heads = tuple(head(x).square().mean() for head in self.heads)
        return inside(heads) if inside else OUTPUTS[self.program.output][0](heads)


class ManualAllreduce(nn.Module):
    """The reference for calls that DDP cannot handle. It allreduces all gradients after each backward pass."""

    def __init__(self, module):
        super().__init__()
        self.module, self.sync, self.buffers_are_due = module, True, True
        self.shared = [
            p for name, p in module.named_parameters() if not (module.program.ignored and name == "heads.1.bias")
        ]
        for tensor in [*self.shared, *module.buffers()]:
            self.broadcast(tensor)

    @staticmethod
    def broadcast(tensor):
        values = tensor.detach().to(torch.float64).contiguous().clone()
        dist.broadcast(values, 0)
        tensor.data.copy_(values)

    def forward(self, *args, **kwargs):
        for buffer in self.module.buffers() if self.buffers_are_due else ():
            self.broadcast(buffer)
        self.buffers_are_due = self.sync and torch.is_grad_enabled()
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self):
        self.sync = False
        yield
        self.sync = True

    def average(self):
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.shared]
        used = torch.tensor([p.grad is not None for p in self.shared])
        flat = torch.cat([used, *(gradient.flatten() for gradient in gradients)]) / GROUP.size
        dist.all_reduce(flat)
        used, *means = flat.split([len(used), *(p.numel() for p in self.shared)])
        for p, gradient, is_used, mean in zip(self.shared, gradients, used, means, strict=True):
            if is_used:
                p.grad = gradient.copy_(mean.view(p.shape))


class Run:
    """One program on one wrapper. `seen` collects everything that the program records."""

    def __init__(self, program, make_wrapper):
        torch.manual_seed(1000 * program.seed + RANK)
        self.program, self.own_random = program, random.Random(1000 * program.seed + RANK)
        self.seen, self.kept, self.nodes = [], [], []
        self.module = Model(program)
        self.on_activation = None
        self.add_hooks("before wrapping")
        self.model = make_wrapper(self.module)
        self.add_hooks("after wrapping")
        self.optimizer = torch.optim.SGD(self.module.parameters(), lr=0.02, momentum=0.9, weight_decay=0.01)
        self.flat = None
        for step, calls in enumerate(program.calls):
            self.add_hooks(step)
            if program.change and program.change[0] == step:
                getattr(self, program.change[1])()
            getattr(self, program.zeroing[step])()
            getattr(self, calls)()
            self.record([p.grad for p in self.module.parameters()], self.kept, self.flat)
            self.optimizer.step()
        self.record(list(self.module.state_dict().values()))

    def record(self, *groups):
        for group in groups:
            tensors = group if isinstance(group, list) else [group]
            self.seen += [None if tensor is None else tensor.detach().clone() for tensor in tensors]

    def trained(self):
        return [p for p in self.module.parameters() if p.requires_grad]

    def forward(self, model=None, **options):
        may_skip = self.program.options.get("find_unused_parameters")
        skipped = [index for index in range(len(self.program.layers)) if may_skip and self.own_random.random() < 0.4]
        options.setdefault("between", self.on_activation)
        output = (model or self.model)(torch.randn(4, WIDTH), skipped, **options)
        return None if "inside" in options else OUTPUTS[self.program.output][1](output)

    def backward(self, loss, **options):
        loss.backward(**options)
        if isinstance(self.model, ManualAllreduce) and self.model.sync:
            self.model.average()

    # Hooks

    def add_hooks(self, moment):
        for kind, when, choice in self.program.hooks:
            if when == moment:
                trained = self.trained()
                getattr(self, kind)(trained[choice % len(trained)])

    def scale_incoming(self, parameter):
        parameter.register_hook(lambda gradient: None if gradient is None else gradient * (RANK + 2))

    def scale_accumulated(self, parameter):
        def hook(p):
            p.grad.mul_(0.5)

        parameter.register_post_accumulate_grad_hook(hook)

    def replace_accumulated(self, parameter):
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad / 2))

    def keep_accumulated(self, parameter):
        parameter.register_post_accumulate_grad_hook(lambda p: self.kept.append(p.grad.detach()))

    def read_all_when_accumulated(self, parameter):
        parameter.register_post_accumulate_grad_hook(lambda _: self.record([p.grad for p in self.trained()]))

    def clamp_on_node(self, parameter):
        def hook(*_):
            self.record(parameter.grad)
            parameter.grad.data.clamp_(-0.01, 0.01)

        self.nodes.append(parameter.view_as(parameter).grad_fn.next_functions[0][0])
        self.nodes[-1].register_hook(hook)

    def read_in_module_hook(self, _parameter):
        self.module.layers[-1].register_full_backward_hook(lambda *_: self.record(self.module.heads[1].weight.grad))

    def scale_in_activation_hook(self, _parameter):
        def hook(_gradient):
            if (gradient := self.module.heads[1].weight.grad) is not None:
                gradient.data.mul_(3)

        self.on_activation = lambda x: (x.requires_grad and x.register_hook(hook), x)[1]

    # Ways to begin a step

    def set_to_none(self):
        self.optimizer.zero_grad()

    def set_to_zero(self):
        self.optimizer.zero_grad(set_to_none=False)

    def leave_gradients(self):
        """The step accumulates onto the previous step's mean."""

    def keep_gradients(self):
        forms = [lambda g: g, lambda g: g.detach(), lambda g: g[None], lambda g: torch.from_numpy(g.numpy())]
        # Ranks keep different gradients, and for different times.
        del self.kept[: self.own_random.randint(0, len(self.kept))]
        gradients = [p.grad for p in self.trained() if p.grad is not None and self.own_random.random() < 0.6]
        self.kept += [self.own_random.choice(forms)(gradient) for gradient in gradients]
        self.optimizer.zero_grad()

    def assign_flat_buffer(self):
        chosen = [p for p in self.trained() if p.dtype == torch.float64 and p.is_contiguous()]
        self.optimizer.zero_grad()
        self.flat = torch.zeros(sum(p.numel() for p in chosen))
        for p, part in zip(chosen, self.flat.split([p.numel() for p in chosen]), strict=True):
            p.grad = part.view(p.shape)

    # Changes to the module in mid-run

    def to_channels_last(self):
        self.module.to(memory_format=torch.channels_last)

    def convert_and_back(self):
        for p in self.module.parameters():
            dtype = p.dtype
            p.data = p.data.to(torch.bfloat16)
            p.data = p.data.to(dtype)

    def swap_tensors(self):
        for p in self.module.parameters():
            torch.utils.swap_tensors(p, nn.Parameter(0.9 * p.detach(), p.requires_grad))

    def unfreeze(self):
        self.module.requires_grad_(True)

    # Calls that DDP supports

    def plain(self):
        self.backward(sum(self.forward()))

    def accumulate(self):
        with self.model.no_sync():
            self.plain()
            self.plain()
        self.record([p.grad for p in self.module.parameters()])
        self.plain()

    def two_steps_in_one(self):
        self.plain()
        self.plain()

    def two_forward_passes(self):
        self.backward(sum(self.forward()) + sum(self.forward()))

    def evaluate_first(self):
        with torch.no_grad():
            self.record(list(self.forward()))
        self.plain()

    def bypass_on_one_rank(self):
        self.plain()
        if RANK == 0:
            self.record(list(self.forward(self.module)))
            sum(self.forward(self.module)).backward()
            self.record([p.grad for p in self.module.parameters()])
        self.optimizer.zero_grad()
        self.plain()

    def add_a_penalty(self):
        self.backward(sum(self.forward()) + sum(p.square().sum() for p in self.module.first.parameters()))

    def cut_after_the_output(self):
        loss = sum(self.forward())
        cut = loss.detach().requires_grad_()
        cut.square().backward()
        self.backward(loss, gradient=cut.grad)

    def raise_in_a_micro_batch(self):
        def break_here(x):
            x.register_hook(lambda _: 1 / 0)
            return x

        with self.model.no_sync():
            self.plain()
            with contextlib.suppress(ZeroDivisionError):
                sum(self.forward(between=break_here if RANK == 0 else None)).backward()
        self.plain()

    def half_the_parameters_at_a_time(self):
        loss, trained = sum(self.forward()), self.trained()
        halves = [trained[::2], trained[1::2]]
        # Each rank may have its own order. A hook would then also scale the other rank's share from the first pass.
        for half in halves[:: -1 if RANK and not self.program.hooks else 1]:
            self.backward(loss, inputs=half, retain_graph=True)

    # Calls that DDP rejects or leaves local

    def a_pass_for_each_head(self):
        for loss in self.forward():
            self.backward(loss, retain_graph=True)

    def the_same_graph_twice(self):
        loss = sum(self.forward())
        self.backward(loss, retain_graph=True)
        self.optimizer.zero_grad()
        self.backward(loss)

    def all_forward_passes_first(self):
        for loss in [sum(self.forward()) for _ in range(3)]:
            self.backward(loss)

    def backward_inside_forward(self):
        self.forward(inside=lambda heads: self.backward(sum(heads)))

    def cut_inside_the_module(self):
        def cut(x):
            ends.extend([x, x.detach().requires_grad_()])
            return ends[1]

        ends = []
        self.backward(sum(self.forward(between=cut)))
        self.backward(ends[0], gradient=ends[1].grad)

    def an_old_graph_after_no_sync(self):
        old = sum(self.forward())
        self.plain()
        with self.model.no_sync():
            self.plain()
        self.backward(old)


DDP_CALLS = [
    *("plain", "accumulate", "two_steps_in_one", "two_forward_passes", "evaluate_first", "bypass_on_one_rank"),
    *("add_a_penalty", "cut_after_the_output", "raise_in_a_micro_batch", "half_the_parameters_at_a_time"),
]
OTHER_CALLS = [
    *("a_pass_for_each_head", "the_same_graph_twice", "all_forward_passes_first", "backward_inside_forward"),
    *("cut_inside_the_module", "an_old_graph_after_no_sync"),
]
EARLY_HOOKS = ["scale_incoming", "scale_accumulated", "replace_accumulated"]
# These hooks access gradients after the wrapper's own hook has run.
LATE_HOOKS = [
    *("keep_accumulated", "read_all_when_accumulated", "clamp_on_node", "read_in_module_hook"),
    "scale_in_activation_hook",
]


def make_program(seed):
    """Draws the program for a seed. It is the same on all ranks."""
    r = random.Random(seed)
    program = types.SimpleNamespace(seed=seed, manual=r.random() < 0.35)
    program.layers = r.choices(list(LAYERS), k=r.randint(2, 4))
    program.tied, program.frozen, program.ignored = (r.random() < 0.25 for _ in range(3))
    find_unused, view = r.random() < 0.35, r.choice([None, None, None, False, True])
    program.options = {"find_unused_parameters": find_unused, "bucket_cap_mb": r.choice([25, 1e-3, 1e-5])}
    program.options |= {} if view is None else {"gradient_as_bucket_view": view}
    program.options |= {"broadcast_buffers": False} if not program.manual and r.random() < 0.2 else {}
    program.own_options = {"overlap": r.random() < 0.9, "deterministic": r.random() < 0.2}
    program.output = r.choice(list(OUTPUTS)[: 2 if find_unused and not program.manual else None])
    program.reentrant = r.choice([None, None, False, True])
    if program.reentrant and find_unused and not program.manual:
        program.reentrant = False

    hooks = EARLY_HOOKS + ([] if program.manual or view else LATE_HOOKS)
    moments = ["before wrapping", "after wrapping", 1, 3]
    program.hooks = [(r.choice(hooks), r.choice(moments), r.randrange(100)) for _ in range(r.choice([0, 0, 1, 2, 3]))]

    calls = DDP_CALLS + (2 * OTHER_CALLS if program.manual else [])
    if program.reentrant:
        # Neither wrapper allows a layer to be recomputed more often than before, and PyTorch rejects `inputs` here.
        calls = [name for name in calls if name not in ("two_forward_passes", "half_the_parameters_at_a_time")]
    if not program.manual and (find_unused or any(kind in LATE_HOOKS for kind, _, _ in program.hooks)):
        calls = [name for name in calls if name != "half_the_parameters_at_a_time"]
    if not program.manual and find_unused:
        # DDP looks for unused parameters only in the last forward pass, and counts a local pass as a use.
        calls = [name for name in calls if name not in ("two_forward_passes", "bypass_on_one_rank")]
    if not program.manual and OLDEST_TORCH:
        # The DDP of PyTorch 2.3 overwrites saved buffers, and does not average what only a micro-batch has used.
        failing = ["two_forward_passes", *(("accumulate", "raise_in_a_micro_batch") if find_unused else ())]
        calls = [name for name in calls if name not in failing]
    program.calls = r.choices(calls, k=STEPS)

    zeroing = ["set_to_none", "set_to_none", "set_to_zero", "leave_gradients"]
    zeroing += [] if view else ["keep_gradients", "assign_flat_buffer"]
    program.zeroing = r.choices(r.sample(zeroing, r.randint(1, 3)), k=STEPS)

    # DDP supports none of these changes. After a change of layout it even permutes the gradient's elements.
    changes = ["to_channels_last", "convert_and_back", "unfreeze"]
    changes += ["swap_tensors"] if not OLDEST_TORCH and not program.hooks else []
    program.change = (r.randrange(STEPS), r.choice(changes)) if program.manual and r.random() < 0.6 else None
    # Small gradients are copied and large ones aliased. A weight has 512 bytes here, and a bias 64.
    program.small_bytes = r.choice([0, 100, 1000])
    return program


def difference(program):
    reference = (
        ManualAllreduce
        if program.manual
        else lambda module: nn.parallel.DistributedDataParallel(module, **program.options)
    )
    theirs = Run(program, reference)
    with mock.patch.multiple(_slot, SMALL_BYTES=program.small_bytes, STREAMED_BYTES=program.small_bytes):
        ours = Run(program, lambda module: wrap(module, **program.options, **program.own_options))
    drift = ours.model.compare_replicas()
    ours.model.close()
    try:
        torch.testing.assert_close(ours.seen, theirs.seen, rtol=1e-5, atol=1e-6)
    except AssertionError as error:
        return str(error)
    return drift and f"the replicas differ in {drift}"


class RandomPrograms(unittest.TestCase):
    def test_each_program_matches_the_reference(self):
        torch.set_default_dtype(torch.float64)
        self.addCleanup(torch.set_default_dtype, torch.float32)
        failures = []
        ranges = [span.split(":") for span in os.environ.get("SEEDS", "0:200").split(",")]
        for seed in (seed for first, end in ranges for seed in range(int(first), int(end))):
            program = make_program(seed)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                try:
                    if found := difference(program):
                        failures.append(f"{program}\n{found}")
                except Exception as error:
                    GROUP.abort(f"seed {seed} raised")
                    raise AssertionError("\n\n".join([*failures, f"{program} raised"])) from error
        if failures:
            self.fail("\n\n".join(failures))
