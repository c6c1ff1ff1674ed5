"""Checks that the harness reports a failure on any rank. ON_PURPOSE is the program built from on_purpose.cpp."""

import os
import subprocess
import unittest


def run(tests, limit_s=60, **env):
    command = ["mpirun", "-n", "2", os.environ["ON_PURPOSE"], f"--gtest_filter={tests}"]
    env = os.environ | env | {"GRADSYNC_TEST_LIMIT": str(limit_s)}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=100, check=False)


class Harness(unittest.TestCase):
    def test_each_test_is_reported_once(self):
        result = run("*Passes:*Skips")
        self.assertEqual(result.returncode, 0)
        self.assertEqual(result.stdout.count("OnPurpose.Passes"), 1)
        self.assertIn("1 passed, 0 failed, 1 skipped", result.stdout)

    def test_a_failure_on_another_rank_fails_the_run(self):
        result = run("*Passes:*Fails*")
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("FAILED on rank 1", result.stdout)
        self.assertIn("1 passed, 1 failed", result.stdout)

    def test_a_hang_is_ended(self):
        result = run("*Hangs*", limit_s=1)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("HUNG OnPurpose.HangsOnRankOne", result.stderr)

    def test_all_setups_that_lack_a_gpu_are_one_skip(self):
        without_gpu = {"WITH_SETUPS": "1", "CUDA_VISIBLE_DEVICES": ""}
        result = run("EverySetup.*", **without_gpu)
        self.assertEqual(result.returncode, 0)
        self.assertRegex(result.stdout, r"the tests on mpi_device, nccl, .*: skipped")
        self.assertRegex(result.stdout, r"[1-9]\d* passed, 0 failed, 1 skipped")
        self.assertEqual(run("*/nccl", **without_gpu).returncode, 77)

    def test_running_nothing_is_no_success(self):
        self.assertEqual(run("*Skips").returncode, 77)
        self.assertEqual(run("Misspelt").returncode, 1)
