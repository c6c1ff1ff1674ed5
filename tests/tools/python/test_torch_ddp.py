"""DDP's arguments and methods beyond the plain loop, each beside DDP on Gloo. Every rank runs this, under mpirun."""

import copy
import inspect
import io
import pickle
import tempfile
import unittest

import gradsync
import torch
import torch.distributed as dist
from gradsync.torch import DistributedDataParallel
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    debugging_hooks,
    default_hooks,
    post_localSGD_hook,
    powerSGD_hook,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch_ranks import GROUP, RANK, needs_recent_torch, wrap
from torch_ranks import setUpModule as setUpModule

TorchDDP = nn.parallel.DistributedDataParallel


def network():
    """Its weights are large enough to be averaged in place, and the rest are copied."""
    return nn.Sequential(
        nn.Linear(8, 1200), nn.Tanh(), nn.Linear(1200, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 8)
    )


def loss_of(model):
    return (model(torch.randn(6, 8)) - 1).square().mean()


def train(model, steps=4, loss=loss_of, optimizer=None, set_to_none=True):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad(set_to_none)
        loss(model).backward()
        optimizer.step()


class LikeDDP(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.own_backend = dist.new_group(backend="gradsync")
        cls.addClassCleanup(dist.destroy_process_group, cls.own_backend)

    def assert_like_ddp(self, run=train, make=network, tolerance=1e-5, groups=None, **options):
        """Runs DDP on Gloo, and the wrapper with each of the groups."""
        states = []
        for kind, group in [
            (TorchDDP, None),
            *((DistributedDataParallel, one) for one in groups or [self.own_backend]),
        ]:
            torch.manual_seed(RANK)
            module = make()
            model = kind(module, process_group=group, **options)
            before = copy.deepcopy(model.state_dict())
            states.append((run(model), model.state_dict()))
            self.assertFalse(all(torch.equal(before[name], value) for name, value in model.state_dict().items()))
            torch.testing.assert_close(states[-1], states[0], rtol=tolerance, atol=tolerance)


class Arguments(LikeDDP):
    def test_it_is_a_ddp_with_each_of_its_arguments_and_public_names(self):
        ours, theirs = (list(inspect.signature(kind).parameters) for kind in (DistributedDataParallel, TorchDDP))
        self.assertEqual([name for name in ours if name in theirs], theirs)
        model, reference = DistributedDataParallel(network()), TorchDDP(network())
        self.assertIsInstance(model, TorchDDP)
        self.assertEqual([name for name in dir(reference) if name[0] != "_" and not hasattr(model, name)], [])
        for name in ("process_group", "device", "device_ids", "bucket_bytes_cap", "broadcast_buffers", "static_graph"):
            self.assertEqual(getattr(model, name), getattr(reference, name))
        self.assertEqual(model._get_ddp_logging_data()["world_size"], reference._get_ddp_logging_data()["world_size"])
        with self.assertRaisesRegex(gradsync.UsageError, "reducer._get_local_used_map is private"):
            model.reducer._get_local_used_map()

    def test_any_kind_of_process_group(self):
        self.assert_like_ddp(groups=[None, GROUP, dist.new_group(), self.own_backend])
        alone = [dist.new_group([rank]) for rank in range(GROUP.size)]
        model = DistributedDataParallel(nn.Linear(1, 1), process_group=alone[RANK])
        model(torch.tensor([RANK + 1.0])).backward()
        self.assertEqual(model.module.weight.grad.item(), RANK + 1)
        with self.assertRaisesRegex(gradsync.UsageError, "include this rank"):
            DistributedDataParallel(nn.Linear(1, 1), process_group=alone[1 - RANK])

    @needs_recent_torch("DDP lacks these arguments")
    def test_arguments_that_only_change_how_it_is_done(self):
        for options in (
            {"bucket_cap_mb_list": [0.01, 0.02], "batched_grad_copy": True},
            {"skip_all_reduce_unused_params": True, "find_unused_parameters": True, "lazy_bucket_allocation": True},
            {"static_graph": True, "gradient_as_bucket_view": True},
        ):
            self.assert_like_ddp(**options)

    def test_a_device_mesh_and_delayed_parameters(self):
        module = network()
        module._ddp_params_and_buffers_to_ignore = ["0.weight"]
        model = DistributedDataParallel(
            module,
            device_mesh=init_device_mesh("cpu", (GROUP.size,)),
            delay_all_reduce_named_params=[("0.weight", module[0].weight)],
            param_to_hook_all_reduce=module[0].bias,
        )
        train(model)
        self.assertIsNone(GROUP.compare_replicas([parameter.detach() for parameter in module.parameters()]))

    def test_mixed_precision_computes_narrow_and_keeps_wide_gradients(self):
        policy = torch.nn.parallel.distributed._MixedPrecision(torch.bfloat16, torch.bfloat16, torch.bfloat16)
        model = wrap(nn.Linear(1, 1), mixed_precision=policy)
        output = model(torch.tensor([RANK + 1.001]))
        output.backward()
        gradient = model.module.weight.grad
        self.assertEqual((output.dtype, gradient.dtype, gradient.item()), (torch.bfloat16, torch.float32, 1.5))

    @needs_recent_torch("DDP has no manual finalisation")
    def test_manual_finalisation(self):
        def run(model):
            model.require_manual_backward_finalization = True
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
            optimizer.register_step_pre_hook(lambda *_: model.finalize_backward())
            train(model, optimizer=optimizer)

        self.assert_like_ddp(run)

    def test_the_overrides_of_a_subclass_are_called_as_under_ddp(self):
        def logged(base, name):
            def method(self, *args, **kwargs):
                calls[base].append(name)
                return getattr(base, name)(self, *args, **kwargs)

            return method

        names = ["_pre_forward", "_check_sync_bufs_pre_fwd", "_sync_buffers", "_sync_module_buffers"]
        names += [
            "_default_broadcast_coalesced",
            "_distributed_broadcast_coalesced",
            "_run_ddp_forward",
            "_post_forward",
        ]
        calls = {TorchDDP: [], DistributedDataParallel: []}
        for base in calls:
            model = type("Subclass", (base,), {name: logged(base, name) for name in names})(network())
            model.group = "its own"
            train(model, 2)
            self.assertEqual((calls[base], copy.deepcopy(model).group), (names * 2, "its own"))

    def test_sparse_gradients(self):
        class Tables(nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.bag = nn.Embedding(20, 4, sparse=True), nn.EmbeddingBag(20, 4, sparse=True)
                self.head = nn.Linear(4, 1)

            def forward(self):
                return (
                    self.head(self.table(torch.randint(20, (3,))) * self.bag(torch.randint(20, (3, 2)))).square().sum()
                )

        def run(model):
            def loss(model):
                with model.no_sync():
                    model().backward()
                return model()

            for set_to_none in (True, False):
                train(model, 3, loss, set_to_none=set_to_none)
            return [(p.grad.is_sparse, p.grad.to_dense()) for p in model.parameters()]

        self.assert_like_ddp(run, Tables)

    def test_a_sparse_table_that_some_ranks_or_all_leave_out(self):
        class Tables(nn.ModuleList):
            def forward(self):
                return sum(table(torch.tensor(1)) for table in self[: RANK + 1])

        model = wrap(Tables(nn.Embedding(2, 1, sparse=True) for _ in range(3)), find_unused_parameters=True)
        for _ in range(3):
            model.zero_grad()
            model().backward()
            rows = [None if p.grad is None else p.grad.to_dense().flatten().tolist() for p in model.parameters()]
            self.assertEqual(rows, [[0, 1], [0, 0.5], None])

    @needs_recent_torch("DDP cannot broadcast complex parameters")
    def test_complex_parameters(self):
        def make():
            return nn.Sequential(nn.Linear(8, 600, dtype=torch.complex64), nn.Linear(600, 2, dtype=torch.complex64))

        def run(model):
            for set_to_none in (True, False):
                train(model, 3, lambda m: m(torch.randn(4, 8, dtype=torch.complex64)).abs().mean(), None, set_to_none)

        self.assert_like_ddp(run, make)


class CommunicationHooks(LikeDDP):
    def assert_hook_like_ddp(self, hook, state=lambda group: group, **options):
        def run(model):
            model.register_comm_hook(state(model.process_group), hook)
            train(model, 6)

        self.assert_like_ddp(run, groups=[None, GROUP, self.own_backend], bucket_cap_mb=0.01, **options)

    def test_those_that_average(self):
        self.assert_hook_like_ddp(default_hooks.allreduce_hook)
        self.assert_hook_like_ddp(default_hooks.allreduce_hook, find_unused_parameters=True)
        self.assert_hook_like_ddp(default_hooks.fp16_compress_hook)
        self.assert_hook_like_ddp(default_hooks.fp16_compress_wrapper(default_hooks.allreduce_hook))

    def test_those_that_stay_local(self):
        self.assert_hook_like_ddp(debugging_hooks.noop_hook)
        alone = [dist.new_group([rank]) for rank in range(GROUP.size)][RANK]
        state = post_localSGD_hook.PostLocalSGDState
        self.assert_hook_like_ddp(post_localSGD_hook.post_localSGD_hook, lambda group: state(group, alone, 2))

    def test_power_sgd(self):
        def run(model):
            model.register_comm_hook(
                powerSGD_hook.PowerSGDState(model.process_group, 2, 2), powerSGD_hook.powerSGD_hook
            )
            train(model, 6)

        # On Gloo, the collectives of several buckets race with each other. So the reference has only one.
        self.assert_like_ddp(run, tolerance=1e-4, groups=[self.own_backend, GROUP])
        run(model := DistributedDataParallel(network(), process_group=self.own_backend, bucket_cap_mb=0.01))
        self.assertIsNone(model.compare_replicas())

    @needs_recent_torch("DDP ignores bucket_cap_mb for its first bucket")
    def test_a_hook_sees_the_buckets_of_ddp_while_backward_is_running(self):
        def run(model):
            def hook(seen, bucket):
                shapes = [list(gradient.shape) for gradient in bucket.gradients()]
                self.assertEqual(shapes, [list(parameter.shape) for parameter in bucket.parameters()])
                is_early = model.module[0].weight.grad is None
                seen.append([bucket.index(), bucket.is_last(), is_early, shapes, bucket.buffer().clone()])
                return default_hooks.allreduce_hook(model.process_group, bucket)

            model.register_comm_hook(seen := [], hook)
            train(model, 1)
            seen.clear()
            train(model, 2)
            self.assertEqual([entry[2] for entry in seen], [True, False] * 2)
            return seen

        self.assert_like_ddp(run, bucket_cap_mb=0.01)

    def test_an_optimiser_in_the_hook(self):
        def run(model):
            model._register_fused_optim(torch.optim.SGD, 0.05)
            for _ in range(3):
                model.zero_grad()
                loss_of(model).backward()

        self.assert_like_ddp(run)

    def test_a_wrong_hook_is_rejected(self):
        def annotated(state, bucket: int): ...

        model = wrap(network())
        self.assertRaisesRegex(TypeError, "must be callable", model.register_comm_hook, None, 1)
        self.assertRaisesRegex(ValueError, "bucket annotation", model.register_comm_hook, None, annotated)
        for hook, words in [
            (lambda _, bucket: bucket.buffer(), "must return a torch.futures.Future"),
            (lambda _, bucket: torch.futures.collect_all([]), "future must hold"),
        ]:
            with GROUP.split(0) as group:
                model = wrap(network(), process_group=group)
                model.register_comm_hook(None, hook)
                self.assertRaisesRegex(RuntimeError, "only be called once", model.register_comm_hook, None, hook)
                loss = loss_of(model)
                GROUP.barrier()
                self.assertRaisesRegex(gradsync.Error, f"{words}|hook had been called", loss.backward)


class UnevenInputs(LikeDDP):
    def test_either_rank_may_run_out_first_with_either_divisor(self):
        for short, divides, find_unused in [(0, True, False), (1, False, False), (0, False, True)]:

            def run(model, short=short, divides=divides):
                for steps in (0, 2):
                    with model.join(divides):
                        train(model, steps if short == RANK else 5)
                train(model, 1)

            self.assert_like_ddp(run, groups=[None, GROUP, self.own_backend], find_unused_parameters=find_unused)

    def test_with_accumulation_a_hook_and_a_sparse_table(self):
        def loss(model):
            with model.no_sync():
                loss_of(model).backward()
            return loss_of(model)

        def run(model):
            model.register_comm_hook(model.process_group, default_hooks.allreduce_hook)
            with model.join():
                train(model, 2 + 2 * RANK, loss)

        self.assert_like_ddp(run)
        model = wrap(nn.Embedding(2, 1, sparse=True))
        with model.join():
            for _ in range(RANK):
                model(torch.tensor(1)).backward()
                self.assertEqual(model.module.weight.grad.to_dense().tolist(), [[0], [0.5]])

    def test_together_with_zero_redundancy(self):
        def run(model):
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, model.process_group, lr=0.05)
            with Join([model, optimizer]):
                train(model, 2 + 2 * RANK, optimizer=optimizer)

        self.assert_like_ddp(run)

    def test_all_ranks_may_throw_instead(self):
        model = DistributedDataParallel(network())
        with self.assertRaisesRegex(RuntimeError, "exhausted"), model.join(throw_on_early_termination=True):
            train(model, 1 + RANK)


class Copies(LikeDDP):
    def test_a_pickle_goes_on_training_and_so_does_one_of_ddp(self):
        class AsUnderInstall(pickle.Unpickler):
            def find_class(self, module, name):
                found = super().find_class(module, name)
                return DistributedDataParallel if found is TorchDDP else found

        states = []
        for kind, loader in (
            (TorchDDP, pickle.Unpickler),
            (DistributedDataParallel, pickle.Unpickler),
            (TorchDDP, AsUnderInstall),
        ):
            torch.manual_seed(RANK)
            train(model := kind(network()))
            train(loaded := loader(io.BytesIO(pickle.dumps(model))).load())
            train(twin := copy.copy(loaded))
            states.append(twin.state_dict())
        torch.testing.assert_close(states[1:], [states[0]] * 2)
        self.assertRaisesRegex(gradsync.UsageError, "default process group", pickle.dumps, wrap(network()))

    @needs_recent_torch("the checkpoints of state_dict.py have another form")
    def test_distributed_checkpoints_pass_both_ways(self):
        from torch.distributed import checkpoint
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        def with_optimizer(kind):
            model = kind(network(), process_group=None if kind is TorchDDP else self.own_backend)
            optimizer = torch.optim.Adam(model.parameters())
            train(model, 2, optimizer=optimizer)
            return model, optimizer, dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

        for saver, loader in ((TorchDDP, DistributedDataParallel), (DistributedDataParallel, TorchDDP)):
            with tempfile.TemporaryDirectory() as own:
                dist.broadcast_object_list(folder := [own])
                saved, saved_optimizer, state = with_optimizer(saver)
                checkpoint.save(state, checkpoint_id=folder[0], process_group=saved.process_group)
                model, optimizer, state = with_optimizer(loader)
                checkpoint.load(state, checkpoint_id=folder[0], process_group=model.process_group)
                self.assertIn("0.weight", state["model"])
                set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
                torch.testing.assert_close(list(model.parameters()), list(saved.parameters()))
                torch.testing.assert_close(optimizer.state_dict()["state"], saved_optimizer.state_dict()["state"])
                dist.barrier()


class Tools(LikeDDP):
    def test_the_profiler_shows_the_forward_pass_and_the_collectives(self):
        model = DistributedDataParallel(network(), process_group=self.own_backend)
        with torch.profiler.profile() as profile:
            train(model, 2)
            dist.all_reduce(torch.ones(1), group=self.own_backend)
        counts = {event.key: event.count for event in profile.key_averages()}
        names = "DistributedDataParallel.forward", "gradsync:finish", "gradsync:all_reduce"
        self.assertEqual([counts.get(name) for name in names], [2, 2, 1])

    def test_a_wrapper_is_active_only_during_its_forward_pass(self):
        def active():
            return [kind._get_active_ddp_module() for kind in (TorchDDP, DistributedDataParallel)]

        model, during = wrap(network()), []
        model.module.register_forward_hook(lambda *_: during.extend(active()))
        train(model, 1)
        self.assertEqual((during, active()), ([model] * 2, [None] * 2))

    def test_the_compiler_cuts_the_graph_at_the_buckets(self):
        def counting(graph, _inputs):
            graphs.append(graph)
            return graph.forward

        class Wide(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))

            def forward(self, x):
                return self.layers(x)

        for outside in (True, False):
            torch.compiler.reset()
            graphs, module = [], Wide()
            model = wrap(module if outside else torch.compile(module, backend=counting), bucket_cap_mb=1)
            train(torch.compile(model, backend=counting) if outside else model, 3, lambda m: m(torch.randn(512)).mean())
            buckets = model._attachment.synchroniser._reduction.plan()
            self.assertEqual((len(graphs), len(buckets), model.compare_replicas()), (4, 4, None))

    @needs_recent_torch("compiled autograd has no setting")
    def test_a_compiled_step_is_averaged_but_compiled_autograd_is_rejected(self):
        def compiled_step():
            torch.compiler.reset()
            model.zero_grad()
            torch.compile(lambda: model(torch.tensor([RANK + 1.0])).sum().backward(), backend="eager")()

        model = wrap(nn.Linear(1, 1))
        for _ in range(2):
            compiled_step()
            self.assertEqual(model.module.weight.grad.item(), 1.5)
        with torch._dynamo.config.patch(compiled_autograd=True):
            self.assertRaisesRegex(gradsync.UsageError, "compiled autograd is not supported, because", compiled_step)
