"""Replays a real model's trace on NVIDIA's library, and checks what the library did."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path

TRACE = Path(__file__).resolve().parents[3] / "tools/traces/densenet121.jsonl"
CASE = Path(__file__).resolve().parents[2] / "cases/core-mixed-dtypes.jsonl"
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

    def test_each_launcher_gives_an_nccl_group(self) -> None:
        program = os.environ["GRADSYNC"]
        replay = [program, "replay", str(CASE), "--json", "--timeout", "100"]
        with socket.create_server(("127.0.0.1", 0)) as free:
            master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        mpich = ["mpiexec.mpich", "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2"]
        torchrun = [str(Path(program).parents[2] / "python/bin/torchrun"), "--no-python", "--nproc-per-node", "2"]
        slurm = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "1"}
        jobs = {
            "mpirun": [({}, ["mpirun", "-n", "2"])],
            "mpiexec": [({}, mpich)],
            "torchrun": [({}, [*torchrun, "--master-addr", "127.0.0.1", "--master-port", master["MASTER_PORT"]])],
            "gradsync run": [({}, [program, "run", "-n", "2"])],
            "srun": [(slurm | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank}, ["env"]) for rank in "01"],
            "variables": [({"RANK": rank, "WORLD_SIZE": "2"}, ["env"]) for rank in "01"],
        }
        for name, starts in jobs.items():
            with self.subTest(name):
                if not shutil.which(starts[0][1][0]):
                    self.skipTest(f"{name} is not installed")
                processes = [
                    subprocess.Popen([*launcher, *replay], env=os.environ | master | variables, stdout=subprocess.PIPE)
                    for variables, launcher in starts
                ]
                report = json.loads(b"".join(process.communicate(timeout=250)[0] for process in processes))
                self.assertEqual((report["backend"], report["ranks"], report["wrong"]), ("nccl", 2, 0))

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
