"""Runs a Python program under a launcher, in a folder of its own."""

import os
import subprocess
import sys
import tempfile
import textwrap
import unittest
from pathlib import Path

from plain_ranks import LOOPBACK

MPIRUN = ["mpirun", "-n", "2", sys.executable]
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
# Under torchrun `print` writes word by word, so the ranks' lines would mix.
PREAMBLE = """
import os, sys, time
import gradsync, numpy as np
def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""


def source_of(program: str) -> str:
    return PREAMBLE + textwrap.dedent(program)


def run(launcher: list[str], program: str | Path, **env: str) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(program, str):
            Path(folder, "program.py").write_text(source_of(program))
            program = "program.py"
        return subprocess.run(
            [*launcher, program],
            cwd=folder,
            env=os.environ | LOOPBACK | env,
            capture_output=True,
            text=True,
            timeout=200,
            check=False,
        )


class ProgramTest(unittest.TestCase):
    def assert_prints(self, result: subprocess.CompletedProcess[str], words: str) -> None:
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn(words, result.stdout)
