"""Replays a real model's trace on NVIDIA's library, and checks what the library did."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

TRACE = Path(__file__).resolve().parents[3] / "tools/traces/densenet121.jsonl"
MIB = 1 << 20


class RealReplay(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)

    def run_replay(self, **environment: str) -> subprocess.CompletedProcess[str]:
        command = [os.environ["GRADSYNC"], "replay", str(TRACE), "--backend", "nccl", "--ranks", "4"]
        return subprocess.run(
            [*command, "--compute", "none"], env=os.environ | environment, capture_output=True, text=True, timeout=250
        )

    def check_replay(self, ranks_per_host: int) -> str:
        """Run and check a replay, and return NCCL's log."""
        run = self.run_replay(
            GRADSYNC_SIM_RANKS_PER_HOST=str(ranks_per_host),
            GRADSYNC_SIM_STATS=str(self.folder / "stats.json"),
            NCCL_DEBUG="INFO",
            NCCL_DEBUG_FILE=str(self.folder / "%p.log"),
        )
        self.assertEqual(run.returncode, 0, run.stderr)
        self.assertIn("RIGHT: 0 wrong", run.stdout)
        log = "".join(path.read_text(errors="replace") for path in self.folder.glob("*.log"))
        stats = json.loads((self.folder / "stats.json").read_text())

        code = stats["nccl_version"]
        self.assertIn(f"NCCL version {code // 10000}.{code // 100 % 100}.{code % 100}+", log + run.stdout + run.stderr)
        self.assertEqual(stats["communicators"], 1)
        self.assertEqual(stats["inline_connections"], 0)
        self.assertGreater(stats["nccl_device_bytes"], 32 * MIB)
        # The gradients take 30.4 MiB.
        self.assertIn(stats["device_bytes"] // MIB, range(30, 31 + 16))
        # There are three steps of three buckets. The rendezvous, the first step and the checks add more kernels.
        self.assertIn(stats["nccl_kernels"], range(9, 60))
        self.assertEqual(set(re.findall(r"(\d+\.\d+\.\d+\.\d+)<\d+>", log)), {"127.0.0.1"})
        return log

    def test_one_host_uses_only_nvlink(self) -> None:
        log = self.check_replay(ranks_per_host=4)
        self.assertIn("nNodes 1", log)
        self.assertNotIn("via NET", log)
        self.assertNotIn("via SHM", log)

    def test_two_hosts_use_the_network(self) -> None:
        log = self.check_replay(ranks_per_host=2)
        self.assertIn("nNodes 2", log)
        self.assertIn("via NET/Socket", log)

    def test_a_stripped_library_is_a_skip(self) -> None:
        library = os.environ.get("GRADSYNC_SIM_NCCL", os.environ["NCCL_LIBRARY"])
        subprocess.run(["strip", "-o", self.folder / "libnccl.so.2", library], check=True)
        run = self.run_replay(GRADSYNC_SIM_NCCL=str(self.folder / "libnccl.so.2"))
        self.assertEqual(run.returncode, 77)
        self.assertIn("it is stripped", run.stderr)

    def test_a_missing_library_is_a_failure(self) -> None:
        run = self.run_replay(GRADSYNC_SIM_NCCL=str(self.folder / "libnccl.so.2"))
        self.assertEqual(run.returncode, 1)
        self.assertIn("libnccl.so.2", run.stderr)
