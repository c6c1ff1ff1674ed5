"""Which backward passes are averaged, and what happens when one raises."""

from concurrent.futures import ThreadPoolExecutor

import gradsync
import torch
from known_gradients import Case, X, wrapped
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_ranks import GROUP, RANK, wrap
from torch_ranks import setUpModule as setUpModule


def raising(tensor):
    """Returns a copy of `tensor` whose hook raises, once backward has run everything that uses the copy."""
    result = tensor.clone().requires_grad_() * 1
    result.register_hook(lambda _: 1 / 0)
    return result


class BackwardPasses(Case):
    def test_a_pass_for_each_head(self):
        net, model = wrapped("ab")

        def step():
            for loss in model(lambda self: (self.a * X, self.b * X)):
                loss.backward()

        self.assert_steps(net, step, [1.5, 1.5])

    def test_a_pass_for_each_of_the_inputs(self):
        def step():
            loss = model(lambda self: (self.a + self.b) * X)
            loss.backward(inputs=[net.a], retain_graph=True)
            self.assertEqual(net.a.grad.item(), 1.5)
            loss.backward(inputs=[net.b])

        for find_unused in (False, True):
            net, model = wrapped("ab", find_unused_parameters=find_unused)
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

        for returns, find_unused in ((False, False), (True, False), (True, True)):
            net, model = wrapped("ab", find_unused_parameters=find_unused)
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
        for expected in (-1.5, -4.0, -6.5):
            optimizer.zero_grad()
            model().backward()
            net.a.sum().backward()
            optimizer.step()
            self.assertEqual(net.a.item(), expected)

    def test_one_rank_may_train_the_module_once_the_means_are_applied_or_zeroed(self):
        for between, expected in (("step", -3.0), ("none", 0.0), ("zeros", 0.0)):
            net, model = wrapped()
            optimizer = torch.optim.SGD(net.parameters(), lr=1)
            model().backward()
            optimizer.step() if between == "step" else optimizer.zero_grad(between == "none")
            if RANK == 0:
                net().backward()
                optimizer.step()
                self.assertEqual(net.a.item(), expected)
            model().backward()

    def test_an_optimiser_raises_if_a_gradient_is_none_here_and_may_be_zero_elsewhere(self):
        with GROUP.split(0) as group:
            net, model = wrapped("ab", process_group=group)
            model(lambda self: self.a * X + (0 if RANK else 0 * self.b)).backward()
            GROUP.barrier()
            with self.assertRaisesRegex(gradsync.GroupError, 'no gradient for "b"'):
                torch.optim.SGD(net.parameters(), lr=1).step() if RANK else group.barrier()
            self.assertEqual(net.a.item(), 1)

    def test_so_does_that_of_a_rank_that_has_reached_no_parameter(self):
        for scale in (1, 0):
            with GROUP.split(0) as group:
                net, model = wrapped("ab", process_group=group)
                x = X.clone().requires_grad_()
                model(lambda self, x=x, scale=scale: 2 * x if RANK else scale * self.a * x + 0 * self.b).backward()
                GROUP.barrier()
                with self.assertRaisesRegex(gradsync.GroupError, "no gradient for"):
                    torch.optim.SGD(net.parameters(), lr=1, weight_decay=1).step() if RANK else group.barrier()
                self.assertEqual(net.b.item(), 1)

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

    def test_after_an_exception_an_optimiser_raises_and_a_retry_is_averaged(self):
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
