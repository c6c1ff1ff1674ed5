"""The command under torchrun, and PyTorch under `gradsync run`. TORCH_PYTHON is an interpreter that has PyTorch."""

import json
import os
import subprocess
import unittest

from command import PROGRAM, CommandTest, free_port_pair, gradsync

PYTHON = os.environ.get("TORCH_PYTHON", "")
SCRIPT = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(f"{total.item()}\\n", end="")
dist.destroy_process_group()
"""


@unittest.skipUnless(os.path.exists(PYTHON), "needs PyTorch")
class WithTorch(CommandTest):
    def setUp(self):
        super().setUp()
        # PyTorch takes several times as long to import without its bytecode.
        self.env = {"PYTHONDONTWRITEBYTECODE": "", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

    def test_replay_under_torchrun(self):
        torchrun = [PYTHON, "-m", "torch.distributed.run", "--nproc-per-node=3", "--no-python"]
        master = ["--master-addr=127.0.0.1", f"--master-port={free_port_pair()}"]
        command = [*torchrun, *master, PROGRAM, "replay", self.trace(), "--json"]
        env = os.environ | self.env
        result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)
        self.assertEqual(result.returncode, 0, result.stderr)
        report = json.loads(result.stdout)
        self.assertEqual((report["backend"], report["ranks"], report["wrong"]), ("ucx", 3, 0))

    def test_an_unmodified_script_under_gradsync_run(self):
        # An outer torchrun's variable would keep rank 0 from serving PyTorch's store.
        result = gradsync("run", "-n", 2, PYTHON, "-c", SCRIPT, env=self.env | {"TORCHELASTIC_USE_AGENT_STORE": "True"})
        self.assertEqual((result.returncode, result.stdout), (0, "3\n3\n"), result.stderr)
