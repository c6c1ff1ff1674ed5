"""Hooks and other wrappers that read or change a gradient during backward."""

import gradsync
import torch
from known_gradients import Case, Weights, X, wrapped
from torch import nn
from torch_ranks import GROUP, RANK, wrap
from torch_ranks import setUpModule as setUpModule


def as_hook(function):
    """Drops the result, which PyTorch would reject or treat as a new gradient."""

    def hook(tensor):
        function(tensor)

    return hook


class Hooks(Case):
    def test_a_hook_added_after_wrapping_runs_before_the_mean_is_taken(self):
        net, model = wrapped()
        net.a.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad / 2))
        self.assert_steps(net, lambda: model().backward(), [0.75])

    def test_a_layer_shared_by_two_wrappers(self):
        shared = nn.Linear(1, 500_000, bias=False)
        a, b = (wrap(nn.Sequential(shared)) for _ in range(2))
        for step in range(6):
            shared.zero_grad(step < 3)
            (a(X).sum() + b(X).sum()).backward()
            self.assertEqual(shared.weight.grad.unique().tolist(), [3.0])

    def test_a_shared_layer_that_one_rank_leaves_out(self):
        net = Weights("ab")
        models = [wrap(net, find_unused_parameters=True) for _ in range(2)]

        def path(self):
            return self.a * X if RANK else (self.a + self.b) * X

        self.assert_steps(net, lambda: sum(model(path) for model in models).backward(), [3.0, 1.0])

    def test_an_optimiser_inside_backward_is_rejected_before_it_moves_a_weight(self):
        from torch.distributed.optim import _apply_optimizer_in_backward

        def by_hook(net):
            optimizer = torch.optim.SGD(net.parameters(), lr=1)
            net.a.register_post_accumulate_grad_hook(lambda _: optimizer.step())

        for apply in (by_hook, lambda net: _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 1})):
            for before_wrapping in (True, False):
                net = Weights()
                if before_wrapping:
                    apply(net)
                model = wrap(net)
                if not before_wrapping:
                    apply(net)
                with self.assertRaisesRegex(gradsync.UsageError, "steps 'a' inside backward"):
                    model().backward()
                self.assertEqual(net.a.item(), 1)

    def test_a_hook_may_change_its_weight_but_not_by_the_local_gradient(self):
        net, model = wrapped()
        hook = net.a.register_post_accumulate_grad_hook(as_hook(lambda p: p.clamp_(max=1)))
        self.assert_steps(net, lambda: model().backward(), [1.5])
        hook.remove()
        net.a.register_post_accumulate_grad_hook(as_hook(lambda p: p.sub_(p.grad)))
        with self.assertRaisesRegex(gradsync.UsageError, "changed 'a' inside backward"):
            model().backward()

    def test_a_hand_written_optimiser_is_rejected_in_any_hook_that_appears_late(self):
        def through_data(a):
            a.register_post_accumulate_grad_hook(as_hook(lambda p: p.data.sub_(p.grad)))

        def on_tensor(a):
            a.register_hook(as_hook(a.detach().sub_))

        def on_tensor_through_data(a):
            a.register_hook(as_hook(a.data.sub_))

        for add_hook in (through_data, on_tensor, on_tensor_through_data):
            net, model = wrapped()
            net.a.register_hook(lambda _: None)
            for _ in range(5):
                model().backward()
                torch.optim.SGD(net.parameters(), lr=0).step()
            add_hook(net.a)
            with self.assertRaisesRegex(gradsync.UsageError, "changed 'a' inside backward"):
                model().backward()

    def test_a_hand_written_optimiser_in_a_hook_is_rejected_after_a_warm_up(self):
        net, model = wrapped()
        rates = iter([0] * 5 + [1])
        net.a.register_post_accumulate_grad_hook(as_hook(lambda p: p.data.sub_(next(rates) * p.grad)))
        self.assert_steps(net, lambda: model().backward(), [1.5])
        with self.assertRaisesRegex(gradsync.UsageError, "changed 'a' inside backward"):
            model().backward()

    def test_one_rank_alone_may_have_hooks(self):
        net, model = wrapped()
        if RANK == 0:
            net.a.register_hook(lambda _: None)
            net.a.register_post_accumulate_grad_hook(lambda _: None)
        self.assert_steps(net, lambda: model().backward(), [1.5])

    def test_a_hook_that_takes_the_gradient_away_is_rejected(self):
        net, model = wrapped()
        net.a.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        with self.assertRaisesRegex(gradsync.UsageError, "taken the gradient of 'a' away"):
            model().backward()

    def test_an_activation_hook_that_starts_late_cannot_read_a_half_averaged_gradient(self):
        def step(model, hook):
            x = X.clone().requires_grad_() * 1
            x.register_hook(as_hook(lambda _: hook(model.module.a.grad)))
            model.zero_grad()
            model(lambda self: self.a * x).backward()

        for view in (None, False):
            with GROUP.split(0) as group:
                _, model = wrapped(process_group=group, gradient_as_bucket_view=view)
                seen = []
                for _ in range(2):
                    step(model, lambda gradient: gradient.shape)
                if view is None:
                    with self.assertRaisesRegex(gradsync.UsageError, "'a' was read while it was being averaged"):
                        step(model, torch.Tensor.item)
                else:
                    step(model, lambda gradient, seen=seen: seen.append(gradient.item()))
                    self.assertEqual(seen, [RANK + 1])
                # The other rank must get this far before this one cancels its pass, which fails the group.
                GROUP.barrier()
                model.close()
