"""Runs unmodified scripts under torchrun with and without `-m gradsync.torch`, and compares what they save."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import torch
from plain_ranks import LOOPBACK, master
from whole_programs import MPIRUN, TORCHRUN, ProgramTest, run

SCRIPTS = Path(__file__).resolve().parent / "scripts"
ON_GRADSYNC = ["-m", "gradsync.torch"]
IN_CHARGE = "is in charge of DistributedDataParallel and torch.distributed"


class Scripts(unittest.TestCase):
    def launch(self, command, script):
        # On a host with one GPU, gpu-check names a program that lets the ranks share it.
        if through := os.environ.get("RANKS_THROUGH"):
            command = [*TORCHRUN, "--no-python", through, sys.executable, *command[len(TORCHRUN) :]]
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | LOOPBACK | {"HF_HUB_OFFLINE": "1"}
            arguments = [*command, SCRIPTS / script, folder]
            done = subprocess.run(arguments, env=env, capture_output=True, text=True, timeout=400, check=False)
            self.assertEqual(done.returncode, 0, done.stderr)
            return done, torch.load(f"{folder}/results.pt", map_location="cpu", weights_only=False)

    def assert_same_on_gradsync(self, script):
        theirs, expected = self.launch(TORCHRUN, script)
        ours, results = self.launch([*TORCHRUN, *ON_GRADSYNC], script)
        self.assertRegex(theirs.stdout, "ran on torch.nn.parallel.distributed (gloo|nccl)")
        self.assertRegex(ours.stdout, r"ran on gradsync.torch\S* gradsync")
        self.assertEqual(ours.stderr.count(IN_CHARGE), 1, ours.stderr)
        # This also compares the keys of every checkpoint.
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-6)


class PlainScript(Scripts):
    def test_with_a_sampler_a_resume_and_zero_redundancy(self):
        self.assert_same_on_gradsync("plain.py")


class Frameworks(Scripts):
    def test_trainer_and_accelerate(self):
        self.assert_same_on_gradsync("hugging_face.py")

    def test_lightning_with_automatic_and_manual_optimisation(self):
        self.assert_same_on_gradsync("lightning_modules.py")


class Installing(ProgramTest):
    def test_one_line_reaches_earlier_imports_subclasses_subgroups_and_spawned_processes(self):
        program = """
            import torch, torch.distributed as dist
            from torch.distributed import init_process_group
            from torch.nn.parallel import DistributedDataParallel as DDP
            import gradsync.torch
            def train(rank):
                init_process_group("gloo", rank=rank, world_size=3)
                assert dist.get_backend() in {"gloo"} and dist.get_backend() != "nccl"
                class Forwarding(DDP):
                    def __getattr__(self, name):
                        try:
                            return super().__getattr__(name)
                        except AttributeError:
                            return getattr(self.module, name)
                pair = dist.new_group([0, 2])
                for group in (None, pair) if rank != 1 else (None,):
                    model = Forwarding(torch.nn.Linear(1, 1), process_group=group)
                    model(torch.tensor([1.0 + rank**2 * 3])).backward()
                    shares = model.group is model.process_group.connections.groups[None]
                    say(rank, dist.get_backend(group), model.weight.grad.item(), shares)
                try:
                    dist.recv(torch.ones(1))
                except gradsync.UsageError as error:
                    say("give `src`" in str(error))
                dist.destroy_process_group()
            if __name__ == "__main__":
                assert DDP.__module__.startswith("torch."), "importing must patch nothing"
                gradsync.torch.install()
                assert DDP is gradsync.torch.DistributedDataParallel
                torch.multiprocessing.spawn(train, nprocs=3)
        """
        with master() as address:
            result = run([sys.executable], program, CUDA_VISIBLE_DEVICES="", **address)
        self.assertEqual((result.returncode, result.stderr.count(IN_CHARGE)), (0, 1), result.stderr)
        means = [f"{rank} gradsync 6.0 True" for rank in range(3)] + [f"{rank} gradsync 7.0 True" for rank in (0, 2)]
        self.assertCountEqual(result.stdout.splitlines(), means + 3 * ["True"])

    def test_a_script_that_starts_its_other_rank_and_ends_with_an_exception(self):
        program = """
            import subprocess, torch, torch.distributed as dist
            rank = len(sys.argv) - 1
            if rank == 0:
                other = subprocess.Popen([sys.executable, os.path.abspath(sys.argv[0]), "--help"])
            dist.init_process_group("gloo", rank=rank, world_size=2)
            never_sent = dist.irecv(torch.ones(1), 1 - rank)
            dist.barrier()
            if rank == 1:
                raise ValueError("a bad batch")
            try:
                dist.all_reduce(torch.ones(1))
            except gradsync.GroupError as error:
                say(error, other.wait())
        """
        with master() as address:
            result = run([sys.executable, *ON_GRADSYNC], program, **address)
        self.assert_prints(result, "rank 1 aborted the group: ValueError: a bad batch 1")

    def test_a_script_for_torchrun_runs_under_mpirun(self):
        program = """
            import torch, torch.distributed as dist
            dist.init_process_group()
            dist.all_reduce(total := torch.tensor(int(os.environ["LOCAL_RANK"]) + 1))
            say(total.item())
        """
        with master() as address:
            self.assert_prints(run([*MPIRUN, *ON_GRADSYNC], program, CUDA_VISIBLE_DEVICES="", **address), "3\n3\n")

    def test_hooks_and_pickles_need_no_process_group_of_pytorchs(self):
        program = """
            import pickle, torch
            from gradsync.torch import DistributedDataParallel
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook as power
            hooks = (None, default_hooks.fp16_compress_hook), (power.PowerSGDState(None), power.powerSGD_hook)
            for state, hook in hooks:
                model = pickle.loads(pickle.dumps(DistributedDataParallel(torch.nn.Linear(1, 1))))
                model.register_comm_hook(state, hook)
                model(torch.tensor([model.process_group.rank + 1.0])).backward()
                say(model.module.weight.grad.item())
        """
        self.assert_prints(run(MPIRUN, program), "1.5\n" * 4)

    def test_a_pytorch_that_lacks_a_private_name_is_rejected_on_import(self):
        program = "import torch; del torch._C._storage_Use_Count; import gradsync.torch"
        self.assertRegex(run([sys.executable], program).stderr, "ImportError: .* torch._C._storage_Use_Count, which")
