"""What DDP lacks: weighted means, abandoned steps, the 8-bit wire, and the norm with its skip flag."""

import contextlib
import copy
import itertools
import math

import gradsync
import torch
from known_gradients import Case, Weights, X, wrapped
from torch import nn
from torch_ranks import OLDEST_TORCH, RANK, wrap
from torch_ranks import setUpModule as setUpModule

FUSED = [False] if OLDEST_TORCH else [False, True]


class Table(nn.Module):
    """A sparse and a dense parameter, whose gradients are both X."""

    def __init__(self):
        super().__init__()
        self.table, self.dense = nn.Embedding(2, 1, sparse=True), nn.Parameter(torch.ones(1))

    def forward(self):
        return (self.table(torch.tensor(1)) + self.dense) * X

    def gradients(self):
        return [parameter.grad.to_dense().sum().item() for parameter in self.parameters()]


class Agreement(Case):
    def test_a_mean_weighted_by_tokens_is_that_of_the_whole_batch(self):
        torch.manual_seed(0)
        whole, tokens = nn.Linear(4, 1), torch.randn(10, 4)
        model = wrap(copy.deepcopy(whole), step_agreement=True)
        whole(tokens).square().mean().backward()
        for split in (3, 9, 5):
            own = tokens.tensor_split([split])[RANK]
            model.zero_grad()
            model.set_weight(len(own))
            model(own).square().mean().backward()
            torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in whole.parameters()])

    def test_a_sparse_gradient_is_weighted_too(self):
        model = wrap(net := Table(), step_agreement=True)
        model.set_weight(torch.tensor(1 + 2 * RANK))
        self.assert_steps(net, lambda: model().backward(), [1.75, 1.75])

    def test_one_rank_may_abandon_a_step_at_any_point(self):
        def path(self, where):
            first = self.a * X
            first.register_hook(lambda _: 1 / 0 if where == "backward" else None)
            return 1 / 0 if where == "forward" else first + self.b * X

        def step(where):
            if where == "before":
                raise ZeroDivisionError
            with model.no_sync():
                model(lambda self: path(self, "backward" if where == "micro-batch" else None)).backward()
            model(lambda self: path(self, where)).backward()

        for fused, set_to_none in itertools.product(FUSED, (True, False)):
            net = Weights("ab")
            net.register_buffer("count", torch.zeros(1))
            model = wrap(net, step_agreement=True, bucket_cap_mb=1e-6)
            optimizer = torch.optim.SGD(net.parameters(), lr=0.125, weight_decay=1, fused=fused)
            for where in ("backward", None, "before", "forward", None, "micro-batch", "backward", None):
                before = net.a.item()
                optimizer.zero_grad(set_to_none)
                try:
                    step(where if RANK == 1 else None)
                except ZeroDivisionError:
                    model.abandon()
                self.assertEqual((model.skip_flag.item(), net.gradients()), (1, [0, 0]) if where else (0, [3, 3]))
                optimizer.step()
                self.assertEqual(net.a.item(), before if where else before - (3 + before) / 8)

    def test_a_skipped_step_concerns_only_its_own_optimiser_and_not_the_next_closure(self):
        (net, model), (other, other_model) = wrapped(step_agreement=True), wrapped()
        model.abandon()
        other_model().backward()
        torch.optim.SGD(other.parameters(), lr=1).step()
        torch.optim.SGD(net.parameters(), lr=1).step(lambda: model().backward())
        self.assertEqual((net.a.item(), other.a.item()), (-0.5, -0.5))

    def test_momentum_survives_an_abandoned_first_step(self):
        for fused in FUSED:
            net, model = wrapped(step_agreement=True)
            optimizer = torch.optim.SGD(net.parameters(), lr=1, momentum=0.5, dampening=0.5, fused=fused)
            for step in (model.abandon, lambda model=model: model().backward()):
                step()
                optimizer.step()
            self.assertEqual(net.a.item(), -0.5)

    def test_a_micro_batch_may_be_abandoned_in_a_join_by_one_rank_or_all(self):
        net = Weights()
        net.register_buffer("count", torch.zeros(1))
        model, flags = wrap(net, step_agreement=True), []
        # Each entry is the micro-batch before which a rank abandons the step. Rank 0 joins before the last.
        with model.join():
            for abandons_at in [(1, None), (None, 0), (2, 1), (None, None), (None, 1)][: 4 + RANK]:
                net.zero_grad()
                for index in range(3):
                    if index == abandons_at[RANK]:
                        model.abandon()
                        break
                    with model.no_sync() if index < 2 else contextlib.nullcontext():
                        model().backward()
                flags.append((model.skip_flag.item(), *net.gradients()))
        self.assertEqual(flags, [(1, 0), (1, 0), (1, 0), (0, 4.5), (1, 0)][: 4 + RANK])

    def test_a_rank_that_has_joined_has_no_weight(self):
        net, model = wrapped(step_agreement=True)
        with model.join():
            for _ in range(RANK):
                model().backward()
                self.assertEqual(net.gradients(), [2])

    def test_each_call_names_the_option_that_it_needs(self):
        _, model = wrapped()
        for call in (model.abandon, lambda: model.set_weight(1)):
            self.assertRaisesRegex(gradsync.UsageError, "made with step_agreement=True", call)
        self.assertRaisesRegex(gradsync.UsageError, "nan", wrapped(step_agreement=True)[1].set_weight, math.nan)


class Norm(Case):
    def test_a_script_that_looks_for_fsdps_method_can_clip_without_the_option(self):
        net, model = wrapped()
        model().backward()
        self.assertEqual((model.clip_grad_norm_(1, math.inf).item(), hasattr(model, "grad_norm")), (1.5, False))
        self.assertAlmostEqual(net.a.grad.item(), 1, 5)

    def test_it_covers_sparse_gradients_and_clips_them(self):
        model = wrap(net := Table(), compute_norm=True)
        for limit, expected in ((10, 1.5), (1, 0.5**0.5), (1, 0.5**0.5)):
            net.zero_grad()
            model().backward()
            self.assertAlmostEqual(model.clip_grad_norm_(limit).item(), 1.5 * 2**0.5)
            torch.testing.assert_close(net.gradients(), [expected] * 2, rtol=1e-5, atol=0)

    def test_optimisers_skip_an_overflow_and_clip_scaled_gradients_with_a_scaler_or_without(self):
        for fused, scales in itertools.product(FUSED, (False, True)):
            net, model = wrapped(compute_norm=True)
            optimizer = torch.optim.SGD(net.parameters(), lr=1, fused=fused)
            scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=scales)
            for overflows, expected in ((False, 0.5), (True, 0.5), (False, 0)):
                optimizer.zero_grad()
                scaler.scale(model() * (math.inf if overflows and RANK else 1)).backward()
                with NoHostReads() if fused else contextlib.nullcontext():
                    norm = model.clip_grad_norm_(0.5, scaler=scaler)
                    scaler.step(optimizer)
                scaler.update()
                self.assertEqual((model.skip_flag.item(), norm.item()), (1, math.inf) if overflows else (0, 1.5))
                self.assertAlmostEqual(net.a.item(), expected, 5)
            self.assertEqual(scaler.get_scale(), 512 if scales else 1)


class NoHostReads(torch.overrides.TorchFunctionMode):
    """Raises for a call that would wait for a GPU."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        assert function.__name__ not in ("item", "tolist", "__bool__", "__float__"), function
        return function(*args, **kwargs or {})


class Wire(Case):
    def test_eight_bits_are_near_the_mean_and_the_same_on_all_ranks(self):
        model = wrap(nn.Linear(4096, 1, bias=False), wire_dtype=torch.int8)
        x = torch.linspace(-1, 1, 4096)
        model(x * X).backward()
        gradient = model.module.weight.grad
        self.assertTrue(0 < (gradient - 1.5 * x).abs().max() < 1.5 / 63)
        self.assertIsNone(model.group.compare_replicas(gradient))
