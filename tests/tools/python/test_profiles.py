"""Imports profiles that the installed PyTorch records of its own DDP. GRADSYNC is the path of the command."""

import contextlib
import copy
import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

import gradsync.torch
import torch
import torchvision
from torch import distributed, profiler


class Profiles(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        cls.addClassCleanup(distributed.destroy_process_group)
        cls.model = torch.nn.parallel.DistributedDataParallel(torchvision.models.resnet18())
        cls.optimiser = torch.optim.SGD(cls.model.parameters(), lr=0.01)
        cls.shapes = sorted(list(parameter.shape) for parameter in cls.model.parameters())

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def train(self, passes=1):
        for left in reversed(range(passes)):
            with self.model.no_sync() if left else contextlib.nullcontext():
                self.model(torch.randn(2, 3, 32, 32)).sum().backward()
        self.optimiser.step()
        self.optimiser.zero_grad()

    def record(self, passes=1, **options):
        steps = profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
        save = profiler.tensorboard_trace_handler(str(self.folder / "run"), use_gzip=True)
        with profiler.profile(schedule=steps, on_trace_ready=save, **options) as profile:
            for _ in range(3):
                self.train(passes)
                profile.step()
        return self.folder / "run"

    def gradsync(self, *arguments):
        return subprocess.run(
            [os.environ["GRADSYNC"], *arguments], capture_output=True, text=True, timeout=200, check=False
        )

    def assert_imports(self, profile, syncs):
        trace = self.folder / "trace.jsonl"
        for arguments in (["import", profile, "-o", trace], ["replay", trace, "--backend", "mpi", "--compute", "none"]):
            result = self.gradsync(*arguments)
            self.assertEqual(result.returncode, 0, result.stderr)
        header, *passes = map(json.loads, trace.read_text().splitlines())
        self.assertEqual(sorted(parameter["shape"] for parameter in header["parameters"]), self.shapes)
        self.assertEqual([(one.get("sync", True), len(one["ready"])) for one in passes], [(s, 62) for s in syncs])

    def test_a_kineto_profile(self):
        self.assert_imports(self.record(record_shapes=True, with_stack=True), [True, True])

    def test_labels_give_a_plan_that_training_can_load(self):
        self.model = copy.deepcopy(self.model)
        gradsync.torch.label_gradients(self.model)
        self.assert_imports(self.record(record_shapes=True), [True, True])
        trace, plan = self.folder / "trace.jsonl", self.folder / "plan.json"
        imported = json.loads(trace.read_text().splitlines()[0])["parameters"]
        shapes = {name: list(parameter.shape) for name, parameter in self.model.module.named_parameters()}
        self.assertEqual({parameter["name"]: parameter["shape"] for parameter in imported}, shapes)
        self.assertEqual(self.gradsync("tune", trace, "--bandwidth", "1", "-o", plan).returncode, 0)
        with gradsync.init() as group:
            options = {"process_group": group, "plan_file": plan, "compute_norm": True}
            gradsync.torch.DistributedDataParallel(torchvision.models.resnet18(), **options).close()

    def test_accumulation(self):
        self.assert_imports(self.record(passes=2, record_shapes=True), [False, True] * 2)

    def test_an_execution_trace(self):
        observer = profiler.ExecutionTraceObserver().register_callback(str(self.folder / "nodes.json"))
        self.record(execution_trace_observer=observer)
        observer.unregister_callback()
        self.assert_imports(self.folder / "nodes.json", [True, True])

    def test_without_a_schedule(self):
        with profiler.profile(record_shapes=True) as profile:
            for _ in range(3):
                self.train()
        profile.export_chrome_trace(str(self.folder / "plain.json"))
        self.assert_imports(self.folder / "plain.json", [True] * 3)

    def test_without_shapes(self):
        result = self.gradsync("import", self.record(), "-o", self.folder / "trace.jsonl")
        self.assertEqual(result.returncode, 2)
        self.assertIn("record_shapes=True", result.stderr)
