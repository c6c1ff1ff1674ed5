"""Modules whose parameters change after they have been wrapped."""

import copy
from unittest import mock

import gradsync
import torch
from gradsync.torch import _slot
from known_gradients import Case, Weights, X, wrapped
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_ranks import RANK, needs_recent_torch, wrap
from torch_ranks import setUpModule as setUpModule


class ChangedModules(Case):
    def test_functional_call_leaves_local_tensors_alone_and_keeps_averaging(self):
        net = Weights()
        net.register_buffer("count", torch.zeros(1))
        model = wrap(net)
        for own in (X.clone().requires_grad_(), nn.Parameter(X.clone()), net.a * X):
            count = X.clone()
            torch.func.functional_call(model, {"module.a": own, "module.count": count}, ()).backward()
            self.assertEqual((own.item(), count.item()), (RANK + 1, RANK + 1))
        self.assertEqual(net.gradients(), [2.5])
        self.assert_steps(net, lambda: model().backward(), [1.5])

    def test_a_rejected_change_does_not_stop_averaging(self):
        net, model = wrapped()
        net.b = nn.Parameter(torch.ones(1).to(torch.float8_e4m3fn))
        for _ in range(2):
            with self.assertRaisesRegex(gradsync.UsageError, "'b' is torch.float8_e4m3fn"):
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
            synchronisers.add(model._attachment.synchroniser)

        def one_loss():
            loss = train_only("a") + train_only("b")
            net.a.requires_grad_()
            loss.backward()
            synchronisers.add(model._attachment.synchroniser)

        for step in (micro_batch, one_loss):
            net, synchronisers = Weights("ab"), set()
            net.b.requires_grad_(False)
            model = wrap(net, find_unused_parameters=True)
            self.assert_steps(net, step, [1.5, 1.5])
            self.assertEqual(len(synchronisers), 1)

    def test_a_module_whose_tables_are_replaced(self):
        model = wrap(net := nn.Sequential(nn.Linear(1, 1, bias=False)))
        for change in (lambda: net[0].__init__(1, 1, False), lambda: setattr(net, "_modules", {"0": nn.Linear(1, 1)})):
            model(X).backward()
            change()
            model(X).backward()
            self.assertEqual(net[0].weight.grad.item(), 1.5)

    def test_a_small_parameter_that_is_frozen_between_forward_and_backward_gets_no_gradient(self):
        with mock.patch.object(_slot, "SMALL_BYTES", 100):
            net, model = wrapped("ab", find_unused_parameters=True)
        for freezes in (False, False, False, True):
            net.zero_grad()
            loss = model(lambda self: (self.a + self.b) * X)
            net.a.requires_grad_(not freezes)
            loss.backward()
        self.assertEqual(net.gradients(), [None, 1.5])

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

    def test_a_parameter_may_change_its_dtype_and_its_shape(self):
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
