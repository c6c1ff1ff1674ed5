"""Compares the wrapper with PyTorch's DDP. Every rank runs this: under mpirun on the CPU, or under torchrun on GPUs."""

import contextlib
import copy
import gc
import importlib
import unittest
from unittest import mock

import gradsync
import torch
from gradsync.torch import _optimizers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_ranks import DEVICE, GROUP, OLDEST_TORCH, ON_GPU, RANK, needs_recent_torch, wrap
from torch_ranks import setUpModule as setUpModule


def optional(name):
    """A GPU host, or an environment for the oldest PyTorch, may have only PyTorch itself."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if ON_GPU or OLDEST_TORCH:
            raise unittest.SkipTest(f"needs {name}") from None
        raise


def data(*shape):
    return torch.randn(*shape, device=DEVICE)


def backward(model, step):
    model(data(4, 8)).square().mean().backward()


class Blocks(nn.Module):
    """`path(self, x, *arguments)` is its forward pass."""

    def __init__(self, path=lambda self, x: self.c(self.b(self.a(x)))):
        super().__init__()
        self.a, self.b, self.c = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))
        self.path = path

    def forward(self, x, *arguments):
        return self.path(self, x, *arguments)


class Torch(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(RANK)

    def train(self, model, run_step, steps, set_to_none):
        # Weight decay moves a parameter whose gradient is zeros, and not one whose gradient is None.
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=0.01)
        torch.manual_seed(100 + RANK)
        for step in range(steps):
            optimizer.zero_grad(set_to_none)
            run_step(model, step)
            optimizer.step()

    def assert_like_ddp(self, module, run_step=backward, steps=4, set_to_none=True, reference=None, **options):
        module.to(DEVICE)
        before = copy.deepcopy(module.state_dict())
        theirs = nn.parallel.DistributedDataParallel((reference or copy.deepcopy(module)).to(DEVICE), **options)
        ours = wrap(module, **options)
        for model in (theirs, ours):
            self.train(model, run_step, steps, set_to_none)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-5, atol=1e-6)
        self.assertEqual([p.grad is None for p in ours.parameters()], [p.grad is None for p in theirs.parameters()])
        self.assertFalse(all(torch.equal(before[name], value) for name, value in module.state_dict().items()))
        self.assertIsNone(ours.compare_replicas())
        ours.close()

    def test_resnet_18_in_channels_last_with_its_batch_norm_buffers(self):
        def run_step(model, step):
            images = data(4, 3, 32, 32).contiguous(memory_format=torch.channels_last)
            nn.functional.cross_entropy(model(images), torch.randint(1000, (4,), device=DEVICE)).backward()
            self.assertEqual(model.module.conv1.weight.grad.stride(), model.module.conv1.weight.stride())

        resnet = optional("torchvision").models.resnet18().to(memory_format=torch.channels_last)
        self.assert_like_ddp(resnet, run_step, steps=20)

    def test_gpt_2_with_its_tied_embedding(self):
        def run_step(model, step):
            tokens = torch.randint(1000, (2, 32), device=DEVICE)
            model(tokens, labels=tokens).loss.backward()

        transformers = optional("transformers")
        config = transformers.GPT2Config(
            vocab_size=1000, n_positions=32, n_embd=128, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0
        )
        gpt = transformers.GPT2LMHeadModel(config)
        self.assertIs(gpt.lm_head.weight, gpt.transformer.wte.weight)
        self.assert_like_ddp(gpt, run_step, steps=20, bucket_cap_mb=0.5)

    def test_accumulation_with_either_way_of_zeroing(self):
        def run_step(model, step):
            for _ in range(2):
                with model.no_sync():
                    backward(model, step)
            self.assertIsNotNone(GROUP.compare_replicas(model.module.a[0].weight.grad))
            backward(model, step)

        for set_to_none in (True, False):
            self.assert_like_ddp(Blocks(), run_step, set_to_none=set_to_none, bucket_cap_mb=1e-4)

    @needs_recent_torch("DDP does not average what only a micro-batch has used")
    def test_unused_parameters_on_some_ranks_on_all_and_in_some_passes(self):
        def path(self, x, names):
            for name in names:
                x = getattr(self, name)(x)
            return {"out": [2 * x]}

        def run_step(model, step):
            for names in [[["ab"], ["a"]], [["a"], ["c"]], [["b", "a"], ["a", "a"]], [["a"], ["a"]]][step][RANK % 2]:
                with model.no_sync() if step == 2 and not passes_run else contextlib.nullcontext():
                    model(data(4, 8).requires_grad_(), names)["out"][0].square().mean().backward()
                passes_run.append(names)
            passes_run.clear()

        passes_run = []
        for set_to_none in (True, False):
            self.assert_like_ddp(Blocks(path), run_step, set_to_none=set_to_none, find_unused_parameters=True)

    def test_a_rank_whose_backward_reaches_no_parameter_takes_part(self):
        # DDP cannot do this, so it cannot serve as the reference.
        module = Blocks(lambda self, x: self.a[0](x) if RANK == 0 else 2 * x).to(DEVICE)
        model = wrap(module, find_unused_parameters=True)
        for _ in range(3):
            model.zero_grad()
            model(data(4, 8).requires_grad_()).sum().backward()
            self.assertEqual(module.a[0].bias.grad.tolist(), [4 / GROUP.size] * 8)
            self.assertIsNone(module.b[0].bias.grad)
        model.close()

    def test_checkpointing_of_either_kind_even_of_a_shared_block(self):
        def path(reentrant):
            def run(self, x):
                x = self.a(x)
                for block in (self.b, self.c, self.b):
                    x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
                return x

            return run

        for reentrant in (False, True):
            module, reference = Blocks(path(reentrant)), Blocks(path(None))
            reference.load_state_dict(module.state_dict())
            self.assert_like_ddp(module, reference=reference, bucket_cap_mb=1e-4)

    def test_a_gradient_that_grows_after_it_was_marked_ready_is_an_error(self):
        def path(self, x, uses):
            for _ in range(uses):
                x = checkpoint(self.a, x, use_reentrant=True)
            return self.c(self.b(x))

        with GROUP.split(0) as group, self.assertRaisesRegex(gradsync.GroupError, "'a.0.*' grew"):
            model = wrap(Blocks(path).to(DEVICE), process_group=group)
            for uses in (1, 2):
                model(data(4, 8).requires_grad_(), uses).sum().backward()

    def test_an_unused_parameter_raises_an_error_that_names_it(self):
        with GROUP.split(0) as group, self.assertRaisesRegex(gradsync.GroupError, 'no gradient for "b.0.weight"'):
            self.train(wrap(Blocks(lambda self, x: self.a(x)).to(DEVICE), process_group=group), backward, 2, True)

    def test_frozen_parameters_are_broadcast_and_left_alone(self):
        module = Blocks()
        module.b.requires_grad_(False)
        self.assert_like_ddp(module)

    def test_layers_may_be_unfrozen_replaced_and_frozen_in_mid_run(self):
        def run_step(model, step):
            if step == 1:
                model.module.b.requires_grad_(True)
            if step == 2:
                model.module.c = nn.Linear(8, 2).to(DEVICE)
            if step == 3:
                model.module.a.requires_grad_(False)
            backward(model, step)
            self.assertEqual(
                [p.grad is None for p in model.parameters()], [not p.requires_grad for p in model.parameters()]
            )
            self.assertIsNone(GROUP.compare_replicas([p.grad for p in model.parameters() if p.requires_grad]))

        module = Blocks().to(DEVICE)
        module.b.requires_grad_(False)
        model = wrap(module)
        self.train(model, run_step, 5, True)
        self.assertIsNone(model.compare_replicas())

    def test_grad_scaler_skips_a_step_on_all_ranks_if_one_overflows(self):
        model = wrap(Blocks().to(DEVICE), wire_dtype=torch.float16)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(DEVICE.type, init_scale=1024)
        for step in range(3):
            before = model.module.a[0].weight.clone()
            optimizer.zero_grad()
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = model(data(4, 8)).float().square().mean()
            scaler.scale(loss * (1e9 if (step, RANK) == (1, 1) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            self.assertEqual(torch.equal(before, model.module.a[0].weight), step == 1)
        self.assertEqual((scaler.get_scale(), model.compare_replicas()), (512, None))

    def model_that_can_lose_steps(self):
        model = wrap(nn.Linear(2, 1).to(DEVICE))
        # The wrapper does this only on a GPU, since only there can a step be lost after backward.
        model._attachment.skip_flag_guard = _optimizers.SkipFlagGuard(model.skip_flag, GROUP)
        self.addCleanup(model.close)
        return model

    @needs_recent_torch("no optimiser is fused on the CPU")
    def test_a_fused_optimiser_skips_a_lost_step_with_a_scaler_or_without(self):
        model = self.model_that_can_lose_steps()
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5, fused=True)
        for scaler in (torch.amp.GradScaler(DEVICE.type, enabled=enabled) for enabled in (True, False)):
            for lost in (False, True):
                before = model.module.weight.detach().clone()
                optimizer.zero_grad()
                scaler.scale(model(torch.ones(2, device=DEVICE)).sum()).backward()
                model.skip_flag.fill_(lost)
                scaler.step(optimizer)
                scaler.update()
                self.assertEqual(torch.equal(model.module.weight, before), lost)
                self.assertFalse(hasattr(optimizer, "found_inf"))

    def test_any_other_optimiser_raises_before_a_lost_step_even_one_lost_in_its_closure(self):
        model = self.model_that_can_lose_steps()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.5)

        def closure():
            optimizer.zero_grad()
            model(torch.ones(2, device=DEVICE)).sum().backward()
            model.skip_flag.fill_(lost)

        for step in (
            lambda: (closure(), optimizer.step()),
            lambda: optimizer.step(closure),
            lambda: optimizer.step(closure=closure),
        ):
            for lost in (False, True):
                model.skip_flag.zero_()
                before = model.module.weight.detach().clone()
                with self.assertRaises(gradsync.Error) if lost else contextlib.nullcontext():
                    step()
                self.assertEqual(torch.equal(model.module.weight, before), lost)

    def test_a_lost_step_is_undone_under_cuda_graph_capture(self):
        model = self.model_that_can_lose_steps()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.5)
        model(torch.ones(2, device=DEVICE)).sum().backward()
        optimizer.step()
        tensors = [model.module.weight, optimizer.state[model.module.weight]["momentum_buffer"]]
        for lost in (False, True):
            model.skip_flag.fill_(lost)
            before = [tensor.detach().clone() for tensor in tensors]
            with mock.patch.object(_optimizers, "_is_capturing", return_value=True):
                optimizer.step()
            self.assertEqual(list(map(torch.equal, tensors, before)), [lost, lost])

    @needs_recent_torch("DDP's second forward pass invalidates the buffers of the first")
    def test_a_gradient_penalty_and_two_forward_passes_for_one_backward(self):
        def run_step(model, step):
            x = data(4, 8).requires_grad_()
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            (slope.square().mean() + model(data(4, 8)).mean()).backward()

        self.assert_like_ddp(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)), run_step)

    def test_gradients_whose_storage_the_user_replaces(self):
        def run_step(model, step):
            backward(model, step)
            for parameter in model.parameters():
                parameter.grad.data = parameter.grad.data.clamp(-0.01, 0.01)

        def share(model, step):
            backward(model, step)
            model.share_memory()

        for set_to_none in (True, False):
            for one in (run_step, share):
                self.assert_like_ddp(Blocks(), one, set_to_none=set_to_none)

    def test_a_pass_that_bypasses_the_wrapper_is_local(self):
        def run_step(model, step):
            if RANK == 0:
                backward(model.module, step)
                model.zero_grad()
            backward(model, step)

        self.assert_like_ddp(Blocks(), run_step)

    def test_an_earlier_wrapper_of_the_module_does_nothing(self):
        module = Blocks().to(DEVICE)
        earlier = wrap(module)
        self.train(earlier, backward, 2, True)
        self.assert_like_ddp(module, steps=8, reference=copy.deepcopy(module))
        earlier.close()

    def test_one_forward_pass_outside_no_sync_is_enough(self):
        def run_step(model, step):
            first = model(data(4, 8))
            with model.no_sync():
                second = model(data(4, 8))
            (first + second).square().mean().backward()

        self.assert_like_ddp(Blocks(), run_step)

    def test_each_of_two_backward_passes_is_averaged_and_so_is_a_checkpointed_wrapper(self):
        def twice(model, step):
            for loss in [model(data(4, 8)).square().mean() for _ in range(2)]:
                loss.backward()

        def checkpointed(model, step):
            checkpoint(model, data(4, 8).requires_grad_(), use_reentrant=True).square().mean().backward()

        for run_step in (twice, checkpointed):
            model = wrap(Blocks().to(DEVICE))
            self.train(model, run_step, 3, True)
            self.assertIsNone(model.compare_replicas())
            model.close()

    def test_what_ddp_is_told_to_ignore_is_not_replicated(self):
        module = Blocks()
        module._ddp_params_and_buffers_to_ignore = ["b.0.weight", "b.0.bias"]
        self.assert_like_ddp(module)
        self.assertIsNotNone(GROUP.compare_replicas(module.b[0].weight.detach()))

    def test_an_exception_in_backward_before_any_bucket_is_launched_is_recoverable(self):
        model = wrap(Blocks().to(DEVICE))
        x = data(4, 8).requires_grad_()
        x.register_hook(lambda _: 1 / 0)
        with self.assertRaises(ZeroDivisionError):
            model(x).sum().backward()
        self.train(model, backward, 2, True)
        self.assertIsNone(model.compare_replicas())

    def test_drift_is_found_and_a_dropped_wrapper_removes_its_hooks(self):
        module = Blocks().to(DEVICE)
        model = wrap(module)
        backward(model, 0)
        module.b[0].bias.data[3] += RANK == 1
        self.assertEqual(model.compare_replicas()[0], "b.0.bias")
        gc.disable()
        self.addCleanup(gc.enable)
        del model
        if RANK == 0:
            backward(module, 0)
        self.assertIsNotNone(GROUP.compare_replicas(module.a[0].weight.grad))

    def test_an_unsupported_parameter_is_rejected_with_an_error_that_names_it(self):
        for module, words in [
            (nn.Linear(2, 2).to(torch.float8_e4m3fn), "'weight' is torch.float8_e4m3fn"),
            (nn.ParameterList([torch.eye(2).to_sparse()]), "'0' is torch.sparse_coo"),
            (nn.LazyLinear(2), "'weight' is not initialised"),
        ]:
            with self.assertRaisesRegex(gradsync.UsageError, words):
                wrap(module)
        sparse = Blocks(lambda self, x: nn.functional.embedding(x, self.a[0].weight, sparse=True)).to(DEVICE)
        with self.assertRaisesRegex(gradsync.UsageError, "'a.0.weight' has a sparse gradient"):
            model = wrap(sparse)
            model(torch.tensor([1], device=DEVICE)).sum().backward()

    def test_ranks_with_different_strides_for_a_weight_are_rejected(self):
        module = nn.Conv2d(3, 3, 3).to(DEVICE, memory_format=torch.channels_last if RANK else torch.contiguous_format)
        with GROUP.split(0) as group, self.assertRaisesRegex(gradsync.GroupError, "strides"):
            wrap(module, process_group=group)
