"""The wrapper's options and timeouts."""

import contextlib
import time

import gradsync
import torch
from known_gradients import Case, Weights, X, wrapped
from torch.utils.checkpoint import checkpoint
from torch_ranks import GROUP, RANK, wrap
from torch_ranks import setUpModule as setUpModule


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
            arena = torch.from_dlpack(model._attachment.synchroniser._reduction.memory(0))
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
        for expected in (3.0, 4.5):
            model().backward()
            self.assertEqual((view.item(), net.gradients()), (expected, [expected]))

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
        self.addCleanup(lambda: gradsync.init(None, gradsync.GroupOptions(timeout=60)).close())
        gradsync.init(torch.device("cpu"), gradsync.GroupOptions(timeout=4, log_level="off")).close()
        _, model = wrapped(process_group=None)
        with contextlib.closing(model.group), contextlib.closing(model):
            if RANK == 0:
                with self.assertRaisesRegex(gradsync.GroupTimeoutError, "after 4 s"):
                    model().backward()
            GROUP.barrier()
        with gradsync.torch.default_group() as after_closing:
            after_closing.barrier()
            self.assertIsNot(after_closing, model.group)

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
