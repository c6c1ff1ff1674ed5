"""Small programs with known right values. Both of two ranks run this, under mpirun.

Rank r's input is r + 1, so the mean gradient of a weight that multiplies it is 1.5.
"""

import contextlib
import copy
import time
import unittest
from concurrent.futures import ThreadPoolExecutor

import gradsync
import torch
from test_torch import GROUP, RANK, needs_recent_torch, setUpModule, wrap  # noqa: F401
from torch import nn
from torch.utils.checkpoint import checkpoint

X = torch.tensor([RANK + 1.0])


class Weights(nn.Module):
    """Weights of 1 named a, b and c. Its forward pass is the function that it is given."""

    def __init__(self, names="a"):
        super().__init__()
        for name in names:
            self.register_parameter(name, nn.Parameter(torch.ones(1)))

    def forward(self, path=lambda self: self.a * X):
        return path(self)

    def gradients(self):
        return [None if p.grad is None else p.grad.item() for p in self.parameters()]


def wrapped(names="a", **options):
    net = Weights(names)
    return net, wrap(net, **options)


def as_hook(function):
    """Drops the result, which PyTorch would reject or take for a gradient."""

    def hook(tensor):
        function(tensor)

    return hook


def raising(tensor):
    """Backward raises when it has gone through everything that uses the result."""
    result = tensor.clone().requires_grad_() * 1
    result.register_hook(lambda _: 1 / 0)
    return result


class Case(unittest.TestCase):
    def assert_steps(self, net, step, right):
        """The first step learns and the later ones overlap, with new gradients and then with zeroed ones."""
        for set_to_none in (True, True, True, False, False):
            net.zero_grad(set_to_none)
            step()
            self.assertEqual(net.gradients(), right)


class TouchedGradients(Case):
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

    def test_a_hook_may_change_its_weight_but_not_by_the_ranks_own_gradient(self):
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
                # The other rank must get this far before this one drops its pass, which fails the group.
                GROUP.barrier()
                model.close()


class BackwardPasses(Case):
    def test_one_for_each_head(self):
        net, model = wrapped("ab")

        def step():
            for loss in model(lambda self: (self.a * X, self.b * X)):
                loss.backward()

        self.assert_steps(net, step, [1.5, 1.5])

    def test_one_for_each_of_the_inputs(self):
        def step():
            loss = model(lambda self: (self.a + self.b) * X)
            loss.backward(inputs=[net.a], retain_graph=True)
            self.assertEqual(net.a.grad.item(), 1.5)
            loss.backward(inputs=[net.b])

        for finds_unused in (False, True):
            net, model = wrapped("ab", find_unused_parameters=finds_unused)
            self.assert_steps(net, step, [1.5, 1.5])

    def test_inside_the_forward_pass_even_under_no_grad(self):
        net, model = wrapped()
        path = torch.enable_grad()(lambda self: (self.a * X).backward())
        self.assert_steps(net, lambda: model(path), [1.5])
        self.assert_steps(net, torch.no_grad()(lambda: model(path)), [1.5])

    def test_through_a_loss_that_the_module_does_not_return(self):
        def path(self):
            hidden.append(checkpoint(lambda x: self.b * x, X.clone().requires_grad_(), use_reentrant=True))
            return self.a * X

        def step():
            model(path).backward()
            hidden.pop().square().sqrt().backward()

        hidden = []
        net, model = wrapped("ab")
        self.assert_steps(net, step, [1.5, 1.5])

    def test_on_another_thread_than_the_forward_pass(self):
        def step():
            hidden = []
            model(lambda self: hidden.extend([self.a * X, self.b * X]))
            for loss in hidden:
                other.submit(loss.backward).result()

        net, model = wrapped("ab")
        with ThreadPoolExecutor(1) as other:
            self.assert_steps(net, step, [1.5, 1.5])

    def test_for_the_inputs_of_a_head_that_another_thread_made(self):
        def step():
            a, b = model(lambda self: (self.a * X, other.submit(lambda: self.b * X).result()))
            a.sum().backward(inputs=[net.a])
            b.sum().backward(inputs=[net.b])

        net, model = wrapped("ab", find_unused_parameters=True)
        with ThreadPoolExecutor(1) as other:
            self.assert_steps(net, step, [1.5, 1.5])

    def test_for_a_parameter_that_the_first_pass_left_out(self):
        def step(returns):
            y = model(lambda self: (self.a * X, self.b) if returns else (self.a * X,))[0]
            y.backward()
            (net.b * y.detach()).backward()

        for returns, finds_unused in ((False, False), (True, False), (True, True)):
            net, model = wrapped("ab", find_unused_parameters=finds_unused)
            self.assert_steps(net, lambda returns=returns: step(returns), [1.5, 1.5])

    def test_a_local_pass_on_top_of_the_mean_cannot_be_applied(self):
        def returned_parameter(net, model):
            y, a = model(lambda self: (self.a * X, self.a))
            y.backward()
            (a * y.detach()).backward()

        def gradient_penalty(net, model):
            x = X.clone().requires_grad_()
            y = model(lambda self: self.a * x)
            (slope,) = torch.autograd.grad(y, x, create_graph=True)
            y.backward(retain_graph=True)
            (slope * X).backward()

        def unused_probe(net, model):
            y = model()
            y.backward()
            (net.b * y.detach()).backward()

        for passes in (returned_parameter, gradient_penalty, unused_probe):
            net, model = wrapped("ab", find_unused_parameters=True)
            passes(net, model)
            with self.assertRaisesRegex(gradsync.UsageError, "update of '[ab]' differs between ranks"):
                torch.optim.SGD(net.parameters(), lr=1).step()
            self.assertEqual((net.a.item(), net.b.item()), (1, 1))
            for parameter in net.parameters():
                parameter.data -= 0 if parameter.grad is None else parameter.grad
            with self.assertRaisesRegex(gradsync.UsageError, "update of '[ab]' differs between ranks"):
                model()

    def test_a_penalty_on_the_weights_may_have_a_pass_of_its_own(self):
        net, model = wrapped()
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        for right in (-1.5, -4.0, -6.5):
            optimizer.zero_grad()
            model().backward()
            net.a.sum().backward()
            optimizer.step()
            self.assertEqual(net.a.item(), right)

    def test_one_rank_may_train_the_module_once_the_means_are_applied_or_zeroed(self):
        for between, right in (("step", -3.0), ("none", 0.0), ("zeros", 0.0)):
            net, model = wrapped()
            optimizer = torch.optim.SGD(net.parameters(), lr=1)
            model().backward()
            optimizer.step() if between == "step" else optimizer.zero_grad(between == "none")
            if RANK == 0:
                net().backward()
                optimizer.step()
                self.assertEqual(net.a.item(), right)
            model().backward()

    def test_an_optimiser_is_stopped_if_a_gradient_is_none_here_and_may_be_zero_elsewhere(self):
        with GROUP.split(0) as group:
            net, model = wrapped("ab", process_group=group)
            model(lambda self: self.a * X + (0 if RANK else 0 * self.b)).backward()
            GROUP.barrier()
            with self.assertRaisesRegex(gradsync.GroupError, 'no gradient for "b"'):
                torch.optim.SGD(net.parameters(), lr=1).step() if RANK else group.barrier()
            self.assertEqual(net.a.item(), 1)

    def test_a_rank_that_reaches_no_parameter_takes_part(self):
        net, model = wrapped()
        x = X.clone().requires_grad_()
        self.assert_steps(net, lambda: model(lambda self: self.a * x if RANK else 2 * x).backward(), [1.0])

    def test_a_second_pass_on_one_rank_is_not_paired_with_the_next_step(self):
        GROUP.barrier()
        with gradsync.init(None, gradsync.GroupOptions(timeout=5, log_level="off")) as group:
            _, model = wrapped(process_group=group)
            loss = model()
            loss.backward(retain_graph=True)
            with self.assertRaises(gradsync.GroupError):
                (model() if RANK else loss).backward()

    def test_an_exception_in_a_micro_batch_does_not_lose_which_parameters_were_used(self):
        net, model = wrapped("abc", find_unused_parameters=True)
        with model.no_sync():
            model(lambda self: (self.b if RANK else self.a) * 1).backward()
            with self.assertRaises(ZeroDivisionError):
                x = raising(torch.zeros(1))
                model(lambda self: self.c * x).backward()
        model(lambda self: self.c * 1).backward()
        self.assertEqual(net.gradients(), [0.5, 0.5, 1.0])

    def test_after_an_exception_an_optimiser_is_stopped_and_a_retry_is_averaged(self):
        net, model = wrapped()
        optimizer = torch.optim.SGD(net.parameters(), lr=1)
        x = X.clone().requires_grad_() * 1
        hook = x.register_hook(lambda _: 1 / 0)
        loss = model(lambda self: self.a * x)
        with self.assertRaises(ZeroDivisionError):
            loss.backward(retain_graph=True)
        with self.assertRaisesRegex(gradsync.UsageError, "'a' has not been averaged"):
            optimizer.step()
        hook.remove()
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
        self.assertEqual(net.a.item(), -0.5)

    def test_a_forward_pass_that_raises_expects_no_backward_pass(self):
        net, model = wrapped()
        if RANK == 0:
            with self.assertRaises(ZeroDivisionError):
                model(lambda self: 1 / 0)
        with model.no_sync():
            model().backward()
        self.assertEqual(net.gradients(), [RANK + 1])

    def test_through_a_compiled_wrapper(self):
        net = nn.Sequential(nn.Linear(1, 1, bias=False))
        model = torch.compile(wrap(net), backend="eager")
        for _ in range(3):
            net.zero_grad()
            model(X).backward()
            self.assertEqual(net[0].weight.grad.item(), 1.5)


class ChangedModules(Case):
    def test_functional_call_leaves_the_ranks_own_tensors_alone_and_averaging_on(self):
        net = Weights()
        net.register_buffer("count", torch.zeros(1))
        model = wrap(net)
        for own in (X.clone().requires_grad_(), nn.Parameter(X.clone()), net.a * X):
            count = X.clone()
            torch.func.functional_call(model, {"module.a": own, "module.count": count}, ()).backward()
            self.assertEqual((own.item(), count.item()), (RANK + 1, RANK + 1))
        self.assertEqual(net.gradients(), [2.5])
        self.assert_steps(net, lambda: model().backward(), [1.5])

    def test_a_rejected_change_leaves_averaging_on(self):
        net, model = wrapped()
        net.b = nn.Parameter(torch.ones(1, dtype=torch.complex64))
        for _ in range(2):
            with self.assertRaisesRegex(gradsync.UsageError, "'b' is torch.complex64"):
                model()
        del net.b
        self.assert_steps(net, lambda: model().backward(), [1.5])

    def test_only_new_parameters_are_broadcast_and_micro_batches_survive(self):
        net = Weights("ab")
        net.b.requires_grad_(False)
        model = wrap(net, find_unused_parameters=True)
        net.b.data.fill_(RANK)
        with model.no_sync():
            model().backward()
        net.c = nn.Parameter(X.clone())
        model(lambda self: self.c * X).backward()
        self.assertEqual((net.b.item(), net.c.item(), net.gradients()), (RANK, 1, [1.5, None, 1.5]))

    def test_a_parameter_that_is_frozen_when_another_is_unfrozen_keeps_its_pending_gradient(self):
        def train_only(name):
            for other, parameter in net.named_parameters():
                parameter.requires_grad_(other == name)
            return model(lambda self: getattr(self, name) * X)

        def micro_batch():
            with model.no_sync():
                train_only("a").backward()
            train_only("b").backward()
            synchronisers.add(model._synchroniser)

        def one_loss():
            loss = train_only("a") + train_only("b")
            net.a.requires_grad_()
            loss.backward()
            synchronisers.add(model._synchroniser)

        for step in (micro_batch, one_loss):
            net, synchronisers = Weights("ab"), set()
            net.b.requires_grad_(False)
            model = wrap(net, find_unused_parameters=True)
            self.assert_steps(net, step, [1.5, 1.5])
            self.assertEqual(len(synchronisers), 1)

    def test_another_module_may_be_put_in_the_wrapper(self):
        _, model = wrapped()
        model().backward()
        model.module = net = Weights()
        net.a.data.copy_(X)
        net.register_buffer("count", X.clone())
        self.assert_steps(net, lambda: model().backward(), [1.5])
        self.assertEqual((net.a.item(), net.count.item()), (1, 1))

    def test_a_deep_copy_needs_no_other_rank_until_it_is_trained(self):
        net, model = wrapped()
        model().backward()
        if RANK == 0:
            with torch.no_grad():
                self.assertEqual(torch.optim.swa_utils.AveragedModel(model)().item(), 1)
        clone = copy.deepcopy(model)
        self.assert_steps(clone.module, lambda: (2 * clone()).backward(), [3.0])
        self.assertEqual(net.gradients(), [1.5])

    def test_unfreezing_counts_inside_the_forward_pass_and_in_a_checkpointed_wrapper(self):
        def inside():
            model(lambda self: (self.a + self.b.requires_grad_()) * X).backward()

        def checkpointed():
            net.b.requires_grad_()
            x = X.clone().requires_grad_()
            checkpoint(lambda x: model(lambda self: (self.a + self.b) * x), x, use_reentrant=True).backward()

        for step in (inside, checkpointed):
            net = Weights("ab")
            net.b.requires_grad_(False)
            model = wrap(net)
            self.assert_steps(net, step, [1.5, 1.5])

    def test_a_parameter_may_change_its_type_and_its_shape(self):
        net, model = wrapped()
        self.assert_steps(net, lambda: model().backward(), [1.5])
        net.double()
        self.assert_steps(net, lambda: model().backward(), [1.5])
        self.assertEqual(net.a.grad.dtype, torch.float64)
        net.a.grad, net.a.data = None, torch.ones(3)
        model().sum().backward()
        self.assertEqual(net.a.grad.tolist(), [1.5] * 3)

    @needs_recent_torch("swap_tensors rejects a parameter whose node is held")
    def test_a_parameter_whose_tensor_was_swapped(self):
        net, model = wrapped()
        self.assert_steps(net, lambda: model().backward(), [1.5])
        torch.utils.swap_tensors(net.a, nn.Parameter(torch.ones(1)))
        self.assert_steps(net, lambda: model().backward(), [1.5])

    def test_a_forward_pass_may_convert_its_parameters_and_back(self):
        def path(self):
            for dtype in (torch.float64, torch.float32):
                self.a.data = self.a.data.to(dtype)
            return self.a * X

        net, model = wrapped(find_unused_parameters=True, gradient_as_bucket_view=False)
        self.assert_steps(net, lambda: model(path).backward(), [1.5])

    def test_wrapping_in_inference_mode(self):
        net = Weights()
        with torch.inference_mode():
            model = wrap(net)
        self.assert_steps(net, lambda: model().backward(), [1.5])

    def test_gradients_follow_a_change_of_layout(self):
        net = nn.Conv2d(3, 4, 2, bias=False)
        model = wrap(net).to(memory_format=torch.channels_last)
        image = torch.arange(12.0).view(1, 3, 2, 2)
        for set_to_none in (True, True, False):
            net.zero_grad(set_to_none)
            model(image * X).sum().backward()
            # A fused optimiser pairs the elements of a weight and its gradient by their addresses.
            self.assertEqual(net.weight.grad.stride(), net.weight.stride())
            self.assertTrue(torch.equal(net.weight.grad, 1.5 * image.expand(4, -1, -1, -1)))


class Options(Case):
    def test_a_kept_gradient_keeps_its_value_and_so_does_a_view_of_it(self):
        for view in (None, False):
            for keep in (lambda gradient: gradient, lambda gradient: gradient[0], torch.Tensor.numpy):
                net, model = wrapped(gradient_as_bucket_view=view)
                kept = []
                for scale in (1, 2, 3):
                    net.zero_grad()
                    (scale * model()).backward()
                    kept.append(keep(net.a.grad))
                self.assertEqual([gradient.item() for gradient in kept], [1.5, 3.0, 4.5])

    def test_a_gradient_that_is_not_kept_is_averaged_in_place(self):
        for view, keeps in ((None, False), (True, True)):
            net, model = wrapped(gradient_as_bucket_view=view)
            arena = torch.from_dlpack(model._synchroniser._reducer.gradient(0))
            kept = []
            for set_to_none in (True, True, False):
                net.zero_grad(set_to_none)
                model().backward()
                kept.append(net.a.grad if keeps else None)
                self.assertEqual((type(net.a.grad), net.a.grad.data_ptr()), (torch.Tensor, arena.data_ptr()))

    def test_a_view_of_the_current_gradient_stays_one_when_a_hook_is_added(self):
        net, model = wrapped()
        model().backward()
        view = net.a.grad.view(-1)
        net.a.register_post_accumulate_grad_hook(lambda p: None)
        for right in (3.0, 4.5):
            model().backward()
            self.assertEqual((view.item(), net.gradients()), (right, [right]))

    def test_an_assigned_gradient_receives_the_mean(self):
        for view in (None, False):
            net, model = wrapped(gradient_as_bucket_view=view)
            flat = torch.zeros(2)
            net.a.grad = flat[1:]
            for scale in (1, 2):
                flat.zero_()
                (scale * model()).backward()
                self.assertEqual((flat.tolist(), net.gradients()), ([0, 1.5 * scale], [1.5 * scale]))

    def test_the_default_group_has_the_timeout_of_init(self):
        GROUP.barrier()
        gradsync.init(torch.device("cpu"), gradsync.GroupOptions(timeout=4, log_level="off")).close()
        _, model = wrapped(process_group=None)
        with contextlib.closing(model.process_group), contextlib.closing(model):
            if RANK == 0:
                with self.assertRaisesRegex(gradsync.GroupTimeoutError, "after 4 s"):
                    model().backward()
            GROUP.barrier()

    def test_an_extended_timeout_covers_the_ranks_other_groups(self):
        GROUP.barrier()
        with gradsync.init(None, gradsync.GroupOptions(timeout=4, log_level="off")) as group:
            net, model = wrapped(process_group=group)
            with GROUP.split(0) as failed:
                GROUP.barrier()
                failed.abort("enough")
                with GROUP.extended_timeout(60) if RANK == 0 else contextlib.nullcontext():
                    failed.close()
                    time.sleep(0 if RANK else 6)
            model().backward()
            self.assertEqual(net.gradients(), [1.5])

    def test_dim_is_accepted(self):
        net, model = wrapped(dim=0)
        self.assert_steps(net, lambda: model().backward(), [1.5])

    def test_buffers_are_broadcast_when_the_wrapper_is_checkpointed(self):
        net = Weights()
        net.register_buffer("count", X.clone())
        model = wrap(net)
        for _ in range(3):
            net.count.copy_(X)
            x = X.clone().requires_grad_()
            checkpoint(lambda x: model(lambda self: self.a * x), x, use_reentrant=True).backward()
            self.assertEqual(net.count.item(), 1)

    def test_when_buffers_are_broadcast(self):
        names = ("broadcast_buffers", "forward_sync_buffers", "init_sync", "overlap", "trace_folder", "plan_file")
        for options, at_first, later in [
            (dict.fromkeys(names), True, True),
            ({"broadcast_buffers": False}, False, False),
            ({"forward_sync_buffers": False}, True, False),
            ({"init_sync": False}, False, True),
        ]:
            net = Weights()
            net.register_buffer("count", X.clone())
            model = wrap(net, **options)
            self.assertEqual(net.count.item(), 1 if at_first else RANK + 1)
            net.count.copy_(X)
            model()
            self.assertEqual(net.count.item(), 1 if later else RANK + 1)


class Tensors(Case):
    def test_buffers_of_every_kind_get_rank_0s_values(self):
        def buffers(rank):
            numbers = torch.arange(4.0) + rank
            return {
                "mask": numbers % 2 == 0,
                "short": numbers.to(torch.int16),
                "conjugate": (numbers * 1j).conj(),
                "conjugate_on_rank_0": (numbers * 1j).conj() if rank == 0 else numbers * 1j,
                "negated": (numbers[:1] * 1j).conj().imag,
                "transposed": numbers.clone().view(2, 2).t(),
                "expanded": numbers[:1].clone().expand(3),
                "empty": numbers[:0],
                "whole": numbers,
                "part": numbers[1:3],
            }

        net = Weights()
        for name, buffer in buffers(RANK).items():
            net.register_buffer(f"{name}_buffer", buffer)
        model = wrap(net)
        model()
        self.assertEqual([b.tolist() for b in net.buffers()], [b.tolist() for b in buffers(0).values()])

    def test_parameters_over_one_storage(self):
        net = Weights("ab")
        net.b.data = net.a.data.fill_(RANK + 1)
        model = wrap(net)
        self.assertEqual((net.b.item(), net.b.data_ptr()), (1, net.a.data_ptr()))
        self.assert_steps(net, lambda: model(lambda self: (self.a + 2 * self.b) * X).backward(), [1.5, 3.0])

    def test_buffers_and_frozen_parameters_are_paired_by_name(self):
        net = Weights()
        for name, value in [("near", 1.0), ("far", 100.0)][:: -1 if RANK else 1]:
            net.register_buffer(name, torch.tensor(value + RANK))
            net.register_parameter(f"{name}_weight", nn.Parameter(torch.tensor(value + RANK), requires_grad=False))
        wrap(net)()
        self.assertEqual([t.item() for t in (net.near, net.far, net.near_weight, net.far_weight)], [1, 100, 1, 100])

    def test_buffers_with_other_names_are_rejected(self):
        net = Weights()
        net.register_buffer("far" if RANK else "near", torch.zeros(1))
        with self.assertRaisesRegex(gradsync.UsageError, "rank 0 has 'near' .*, and rank 1 has not"):
            wrap(net)

    def test_anything_may_be_on_the_ignore_list(self):
        net = Weights()
        net.table, net.lazy = nn.Embedding(RANK + 1, 1, sparse=True), nn.LazyLinear(1, bias=False)
        net.elsewhere = nn.Linear(1, 1, bias=False, device="meta", dtype=torch.complex64)
        net.register_buffer("graph", torch.eye(RANK + 1).to_sparse())
        net._ddp_params_and_buffers_to_ignore = ["table.weight", "lazy.weight", "elsewhere.weight", "graph"]
        with contextlib.closing(wrap(net)) as model:
            for _ in range(2):
                model(lambda self: self.a * X + self.table(torch.tensor([0]))[0] * X).backward()
        self.assertEqual((net.a.grad.item(), net.table.weight.grad.to_dense()[0].item()), (3.0, 2 * (RANK + 1)))
