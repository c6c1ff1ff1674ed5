"""`gradsync run` with an elastic job, whose ranks are killed from outside. EXAMPLES is the folder of the programs."""

import contextlib
import os
import random
import re
import signal
import subprocess
import time
from pathlib import Path

from command import PROGRAM, CommandTest, free_port_pair, gradsync, wait_until

EXAMPLES = Path(os.environ["EXAMPLES"])
DATA = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
FASHION = [EXAMPLES / "fashion_mnist", "--data", DATA, "--deterministic", "--epochs", "3"]


def children_of(pid):
    with contextlib.suppress(OSError):
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return []


class Restarts(CommandTest):
    def start(self, *arguments, env=None):
        with open(self.folder / "output", "a") as output:
            command = [PROGRAM, "run", *map(str, arguments)]
            job = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | (env or {}))
        self.addCleanup(job.wait)
        self.addCleanup(job.kill)
        return job

    def output(self):
        return (self.folder / "output").read_text()

    def processes(self, job):
        return [rank for supervisor in children_of(job.pid) for rank in children_of(supervisor)]

    def kill_in_training(self, job, index=0):
        wait_until(lambda: "epoch 1" in self.output())
        os.kill(self.processes(job)[index], signal.SIGKILL)

    def hashes(self):
        return re.findall(r"with the hash (\w+)", self.output())

    def test_the_example_ends_with_the_same_hash_whenever_its_ranks_are_killed(self):
        self.assertEqual(self.start("-n", 3, *FASHION).wait(200), 0)
        job, draw = self.start("-n", 3, "--restarts", 50, *FASHION, "--elastic"), random.Random(1)
        wait_until(lambda: self.processes(job))
        os.kill(self.processes(job)[0], signal.SIGKILL)
        wait_until(lambda: self.output().count("epoch 1") == 2)
        for count in range(1, 5):
            os.kill(draw.choice(self.processes(job)), signal.SIGKILL)
            wait_until(lambda count=count: self.output().count("going on from step") >= count)
            time.sleep(draw.random() / 50)
        self.assertEqual(job.wait(200), 0, self.output())
        self.assertEqual(self.hashes(), self.hashes()[:1] * 2)
        self.assertRegex(
            self.output(), r"rank \d was lost \(its process has ended\); going on from step \d+ with 3 ranks"
        )

    def test_a_spare_takes_over_and_the_job_ends_once_too_few_are_left(self):
        job = self.start("-n", 2, "--spares", 1, *FASHION, "--elastic")
        self.kill_in_training(job)
        wait_until(lambda: "with 2 ranks" in self.output())
        self.kill_in_training(job)
        self.assertEqual(job.wait(60), 128 + signal.SIGKILL)
        self.assertRegex(self.output(), "(?s)no restart is left.*so the job ends")
        self.assertRegex(self.output(), "the job has stopped: .* and no restart is left")

    def test_a_job_that_shrinks_needs_no_restart(self):
        job = self.start("-n", 2, "--restarts", 0, *FASHION, "--elastic", "--shrink")
        self.kill_in_training(job)
        self.assertEqual(job.wait(200), 0, self.output())
        self.assertIn("all 1 ranks hold the same weights", self.output())

    def test_a_rank_is_started_again_on_a_second_host(self):
        flags = [
            "-n",
            1,
            "--nnodes",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free_port_pair(),
            "--restarts",
            1,
        ]
        self.assertIn("GRADSYNC_TOKEN", gradsync("run", *flags, "--node-rank", 0, "true").stderr)
        env = {"GRADSYNC_TOKEN": "secret"}
        hosts = [self.start(*flags, "--node-rank", host, *FASHION, "--elastic", env=env) for host in (0, 1)]
        self.kill_in_training(hosts[1])
        self.assertEqual([host.wait(200) for host in hosts], [0, 0], self.output())
        self.assertEqual(len(self.hashes()), 1)

    def test_a_host_that_has_lost_all_its_ranks_fails(self):
        port, env = free_port_pair(), {"GRADSYNC_TOKEN": "secret"}
        flags = ["-n", 1, "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port, "--restarts", 0]
        hosts = [self.start(*flags, "--node-rank", host, *FASHION, "--elastic", env=env) for host in (0, 1)]
        self.kill_in_training(hosts[0])
        self.assertEqual([host.wait(200) for host in hosts], [128 + signal.SIGKILL, 1], self.output())

    def test_an_error_before_the_first_step_is_not_retried(self):
        for flag, words in (("--nonsense", "usage"), ("--sharded", "dies with its rank")):
            result = gradsync("run", "-n", 2, "--restarts", 5, *FASHION, "--elastic", flag)
            self.assertEqual(result.returncode, 1)
            self.assertIn(words, result.stderr)
            self.assertNotIn("started again", result.stderr)

    def test_the_example_in_c_outlives_a_rank(self):
        job = self.start("-n", 2, "--restarts", 1000, EXAMPLES / "elastic", 200_000)
        while "was lost" not in self.output() and job.poll() is None:
            time.sleep(0.3)
            for newest in self.processes(job)[1:2] if "was lost" not in self.output() else ():
                os.kill(newest, signal.SIGKILL)
        self.assertEqual(job.wait(200), 0, self.output())
        self.assertRegex(self.output(), f"(?s)was lost.*the weight is {sum(range(400_000)) / 2:.1f}\n")
