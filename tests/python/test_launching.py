"""Whole programs: how they start under each launcher, and how they end.

SIMULATED is the package on the simulated device.
"""

import os
import subprocess
import sys
import tempfile
import textwrap
import time
import unittest
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parents[2] / "tools/examples"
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


def run(launcher, program, **env):
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(program, str):
            Path(folder, "program.py").write_text(PREAMBLE + textwrap.dedent(program))
            program = "program.py"
        return subprocess.run(
            [*launcher, program],
            cwd=folder,
            env=os.environ | env,
            capture_output=True,
            text=True,
            timeout=200,
            check=False,
        )


class Launching(unittest.TestCase):
    def assert_prints(self, result, words):
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn(words, result.stdout)

    def test_the_examples(self):
        self.assert_prints(run(MPIRUN, EXAMPLES / "train_torch.py", CUDA_VISIBLE_DEVICES=""), "2 ranks over mpi")
        self.assert_prints(run([sys.executable], EXAMPLES / "train_numpy.py"), "y = 3.000 x -1.000")

    def test_processes_that_mpi_did_not_start_do_not_train_alone(self):
        result = run([sys.executable], "gradsync.init()", WORLD_SIZE="2")
        self.assertIn("UsageError: WORLD_SIZE is 2", result.stderr)

    def test_an_exception_on_one_rank_reaches_the_other_long_before_the_timeout(self):
        # The news may reach rank 0 while it is still finishing `init`.
        program = """
            try:
                group = gradsync.init()
                if group.rank == 1:
                    raise KeyError("no such sample")
                group.barrier()
            except gradsync.GroupError as error:
                say(error.culprits, error)
        """
        start = time.monotonic()
        result = run(MPIRUN, program)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("[1] rank 1 aborted the group: KeyError: 'no such sample'", result.stdout, result.stderr)
        self.assertLess(time.monotonic() - start, 100)

    def test_a_rank_that_exits_with_an_error_ends_the_job(self):
        program = """
            sys.exit(3) if gradsync.init().rank == 1 else time.sleep(100)
            say("still here")
        """
        result = run(MPIRUN, program)
        self.assertEqual((result.returncode, result.stdout), (3, ""))

    def test_a_timeout_has_its_own_class_and_the_late_rank_does_not_hold_up_the_exit(self):
        program = """
            group = gradsync.init(options=gradsync.GroupOptions(timeout=3))
            try:
                time.sleep(150) if group.rank == 0 else group.barrier()
            except gradsync.GroupTimeoutError as error:
                say("timed out on", error.culprits)
        """
        result = run(MPIRUN, program)
        self.assertIn("timed out on [0]", result.stdout)
        self.assertIn("MPI_Finalize has not returned", result.stderr)
        self.assertEqual(result.returncode, 1)

    def test_a_failure_that_all_ranks_have_dealt_with_is_a_clean_exit_however_slowly_python_ends(self):
        program = """
            class Slow:
                def __del__(self, sleep=time.sleep, write=os.write):
                    sleep(12)
                    write(1, b"collected")
            group = gradsync.init()
            slow = Slow() if group.rank == 0 else None
            part = group.split(0)
            group.barrier()
            part.abort("enough")
        """
        result = run(MPIRUN, program)
        self.assert_prints(result, "collected")
        self.assertNotIn("Exception ignored", result.stderr)

    def test_a_forked_child_leaves_the_group_alone(self):
        program = """
            group = gradsync.init()
            reducer = gradsync.Reducer(group, [gradsync.Parameter("w", (1,))])
            gradient = np.from_dlpack(reducer.gradient(0))
            if os.fork() == 0:
                del gradient, reducer, group
                sys.exit(0)
            say("child", os.wait()[1])
            group.barrier()
        """
        self.assert_prints(run(MPIRUN, program), "child 0")

    @unittest.skipUnless("SIMULATED" in os.environ, "needs NCCL")
    def test_torchrun_starts_nccl_on_the_simulated_device(self):
        program = """
            import ctypes
            group = gradsync.init(gradsync.local_rank(), gradsync.GroupOptions(timeout=60))
            reducer = gradsync.Reducer(group, [gradsync.Parameter("w", (4,))], compute_norm=True)
            # The simulated device's memory is the host's underneath.
            ctypes.c_float.from_address(gradsync._core.gradient(reducer._handle, 0)).value = 2 + 2 * group.rank
            reducer.begin()
            reducer.mark_ready(0)
            norm = reducer.finish().norm()
            group.allreduce(reducer.gradient(0))
            say(group.backend, group.size, reducer.gradient(0).__dlpack_device__(), norm.value)
        """
        self.assert_prints(run(TORCHRUN, program, PYTHONPATH=os.environ["SIMULATED"]), "nccl 2 (2, 1) 3.0")
