"""Real training, and what can be seen of it from outside. EXAMPLES is the folder of the programs."""

import gzip
import os
import re
import shutil
import struct
import subprocess
import tempfile
import unittest
from pathlib import Path

from command import PROGRAM, TRACES, CommandTest, gradsync
from plain_ranks import LOOPBACK, master, run_ranks

EXAMPLES = Path(os.environ["EXAMPLES"])
DATA = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
# `tools/test --all` installs PyTorch in the build's folder.
TORCHRUN = shutil.which("torchrun", path=EXAMPLES.parents[1] / "python/bin") or shutil.which("torchrun")


def mpirun(ranks, program, *arguments, **env):
    command = ["mpirun", "-n", str(ranks), EXAMPLES / program, *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=300, check=False)


class Examples(CommandTest):
    def train(self, ranks, *arguments):
        """The final accuracy, and the hash of the weights that the ranks have found to be the same."""
        result = mpirun(ranks, "fashion_mnist", "--data", DATA, *arguments)
        self.assertEqual(result.returncode, 0, result.stderr)
        found = re.search(
            rf"accuracy ([\d.]+)%\nall {ranks} ranks hold the same weights, with the hash (\w+)", result.stdout
        )
        return float(found[1]), found[2]

    def test_fashion_mnist_is_learnt_at_every_number_of_ranks(self):
        for ranks, *arguments in [(1,), (4,), (2, "--int8-wire"), (2, "--power-sgd", "2")]:
            with self.subTest(ranks=ranks, arguments=arguments):
                self.assertGreaterEqual(self.train(ranks, *arguments)[0], 85)

    def test_sharding_changes_no_bit_and_the_recording_replays(self):
        options = ["--epochs", "1", "--deterministic"]
        whole = self.train(3, *options)
        self.assertEqual(self.train(3, *options, "--sharded", "--record", self.folder), whole)
        self.assertNotEqual(self.train(3, *options, "--bf16-wire")[1], whole[1])
        files = sorted(self.folder.glob("*.jsonl"))
        self.assertEqual([len(file.read_text().splitlines()) for file in files], [501] * 3)
        report = self.replay(*files, "--ranks", 3, "--backend", "mpi", "--steps", 20)
        self.assertEqual(
            report["buckets"][0]["parameters"], ["output.bias", "output.weight", "hidden.bias", "hidden.weight"]
        )

    def test_the_manuals_commands(self):
        (self.folder / "build").symlink_to(EXAMPLES.parents[1])
        (self.folder / "tools").symlink_to(TRACES.parent)
        pages = {"integrating.md": "RIGHT: 0 wrong", "bench.md": "RIGHT: 0 elements wrong", "tuning.md": "16384"}
        for page, words in pages.items():
            script = re.search(r"```sh\n(.*?)```", (TRACES.parents[1] / "docs" / page).read_text(), re.DOTALL)[1]
            env = os.environ | {"PATH": f"{EXAMPLES.parent}:{os.environ['PATH']}"}
            result = subprocess.run(
                ["bash", "-ec", script], cwd=self.folder, env=env, capture_output=True, text=True, check=False
            )
            self.assertEqual(result.returncode, 0, result.stderr)
            self.assertIn(words, result.stdout)

    def test_the_tutorial_prints_what_it_shows(self):
        (self.folder / "build").mkdir()
        (self.folder / "build/tools").symlink_to(EXAMPLES.parent)
        (self.folder / "tools").symlink_to(TRACES.parent)
        tutorial = (TRACES.parents[1] / "docs/tutorial.md").read_text()
        # The tests of the Python package run the last command, which needs PyTorch.
        *steps, _ = re.findall(r"```sh\n([^`]*)```\n\n```text\n([^`]*)```", tutorial)
        self.assertEqual(len(steps), 3)

        def stable_lines(output):
            """Times vary, and so do the order of the ranks' lines and how many ranks report an error."""
            return {re.sub(r"^\[[\d:.]+\]| +\d+\.\d\d\b|waited [\d.]+", "", line) for line in output.splitlines()}

        for script, shown in steps:
            # This is what tools/run does once it has built the command.
            script = script.replace("tools/run\n", "tools/run replay tools/traces/resnet50.jsonl --ranks 2\n")
            script = script.replace("tools/run", "build/tools/gradsync")
            env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
            result = subprocess.run(
                ["bash", "-ec", script], cwd=self.folder, env=env, capture_output=True, text=True, check=False
            )
            self.assertEqual(stable_lines(result.stdout + result.stderr), stable_lines(shown))

    def test_a_damaged_data_set_is_named(self):
        images = self.folder / "train-images-idx3-ubyte"
        with gzip.open(DATA / f"{images.name}.gz") as whole:
            start = whole.read(5000)
        for contents, words in [(None, "cannot be read"), (b"<html>" * 9, "is not one of"), (start, "is cut short")]:
            if contents:
                images.write_bytes(contents)
            result = mpirun(1, "fashion_mnist", "--data", self.folder)
            self.assertEqual(result.returncode, 1)
            self.assertRegex(result.stderr, f"{images.name}.* {words}")

    def test_the_environment_records_any_program_and_a_crash_loses_only_the_last_step(self):
        for _ in range(2):
            self.assertEqual(mpirun(2, "flat_trainer", GRADSYNC_TRACES=str(self.folder)).returncode, 0)
        files = sorted(self.folder.glob("*.jsonl"))
        self.assertEqual(len(files), 4)
        files[1].write_text(files[1].read_text()[:-20])
        result = gradsync("replay", *files[:2], "--backend", "mpi", "--compute", "none")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("median of 19 steps", result.stdout)
        self.assertIn("not every rank finished this step", result.stderr)

    @unittest.skipUnless("NVTX_LISTENER" in os.environ, "needs the CUDA Toolkit")
    def test_a_profiler_sees_a_range_for_each_bucket_and_finish(self):
        output = mpirun(2, "train", NVTX_INJECTION64_PATH=os.environ["NVTX_LISTENER"]).stdout
        self.assertIn("nvtx domain gradsync", output)
        self.assertIn("nvtx push bucket 0", output)
        self.assertIn("nvtx push finish 199", output)


class Launchers(unittest.TestCase):
    """One binary ends with the weights that it has under mpirun, however its four ranks are started."""

    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        # The first 600 examples of each file make five steps.
        for file in DATA.glob("*-ubyte.gz"):
            shape_bytes, example_bytes = (8, 28 * 28) if "images" in file.name else (0, 1)
            with gzip.open(file) as whole:
                kind, rest = whole.read(8)[:4], whole.read(shape_bytes + 600 * example_bytes)
            Path(folder.name, file.stem).write_bytes(kind + struct.pack(">I", 600) + rest)
        cls.program = [EXAMPLES / "fashion_mnist", "--data", folder.name, "--epochs", "1", "--deterministic"]
        cls.under_mpirun = mpirun(4, *cls.program)

    def start(self, *command, **env):
        env = os.environ | LOOPBACK | env
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)

    def assert_same_weights(self, *results):
        for result in (self.under_mpirun, *results):
            self.assertEqual(result.returncode, 0, result.stderr)
        self.assertRegex(self.under_mpirun.stdout, r"all 4 ranks hold the same weights, with the hash \w{16}\n$")
        self.assertEqual("".join(result.stdout for result in results), self.under_mpirun.stdout)

    def test_threads(self):
        self.assert_same_weights(self.start(*self.program, "--threads", "4"))

    def test_plain_variables(self):
        self.assert_same_weights(*run_ranks(self.program, [{"RANK": rank, "WORLD_SIZE": "4"} for rank in "0123"]))

    def test_gradsync_run(self):
        self.assert_same_weights(self.start(PROGRAM, "run", "-n", "4", *self.program))

    @unittest.skipUnless(shutil.which("mpiexec.mpich"), "needs MPICH's launcher")
    def test_another_mpi(self):
        launcher = ["mpiexec.mpich", "-launcher", "fork", "-iface", "lo", "-n", "4"]
        with master() as address:
            self.assert_same_weights(self.start(*launcher, *self.program, **address))

    @unittest.skipUnless(TORCHRUN, "needs PyTorch")
    def test_torchrun(self):
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        self.assert_same_weights(self.start(TORCHRUN, *local, "--nproc-per-node=4", "--no-python", *self.program))

    def test_two_hosts_without_mpi(self):
        # mpirun only places the processes in their network namespaces. They see none of its variables.
        as_plain_rank = """
            exec env -i RANK="$OMPI_COMM_WORLD_RANK" WORLD_SIZE=4 MASTER_ADDR=10.0.0.1 \\
                GRADSYNC_SOCKET_IFNAME=wire UCX_NET_DEVICES=wire LD_LIBRARY_PATH="$LD_LIBRARY_PATH" "$@"
        """
        result = self.start(
            TRACES.parent / "peers/two_hosts", "none", "2", "sh", "-c", as_plain_rank, "sh", *self.program
        )
        if result.returncode == 77:
            self.skipTest("needs the right to make network namespaces")
        self.assert_same_weights(result)
