"""Tests the folder that tools/gpu-check packs, and its runner, on the simulated device. BUILD is a finished build."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import unittest
from pathlib import Path

GATHER = Path(__file__).resolve().parents[3] / "tools/gpu/gather.sh"
# A script that hangs. Like mpirun, it starts a child in another process group. Both ignore SIGTERM.
HANG = 'set -m; trap "" TERM; sleep 100 & echo $! >"$OUT/child"; echo started; wait'


def gather(folder, *options):
    subprocess.run([GATHER, os.environ["BUILD"], folder, *options], check=True, timeout=200)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[-1].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def verdicts(output):
    return re.findall(r"(?m)^(ok|skipped|FAILED|not run|cut off) +(\w+)", output)


class GpuCheck(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.packed = Path(folder.name)
        gather(cls.packed, "--simulated")

    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder, self.out = Path(folder.name, "moved"), Path(folder.name, "out")
        shutil.copytree(self.packed, self.folder)
        (self.folder / "bin/python3").symlink_to(sys.executable)
        self.env = {"PATH": "/usr/bin:/bin", "OUT": str(self.out), "CUDA_HOME": str(self.folder)}

    def replace(self, program, script):
        path = self.folder / "bin" / program
        path.unlink(missing_ok=True)
        path.write_text(f"#!/bin/bash\n{script}\n")
        path.chmod(0o755)

    def run_checks(self, *arguments, status):
        command = [self.folder / "run", *arguments]
        result = subprocess.run(command, env=self.env, capture_output=True, text=True, timeout=300, check=False)
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        return result.stdout

    def logs(self):
        with tarfile.open(self.out / "gpu-check.tar.gz") as archive:
            files = [member for member in archive if member.isfile()]
            return {Path(member.name).name: archive.extractfile(member).read().decode() for member in files}

    def assert_child_ended(self):
        pid = int((self.out / "child").read_text())
        self.assertTrue(eventually(lambda: has_ended(pid)))

    def test_the_real_folder_is_small_and_says_when_there_is_no_gpu(self):
        gather(self.folder)
        self.assertLess(sum(path.stat().st_size for path in self.folder.rglob("*")), 60e6)
        self.env |= {"CUDA_VISIBLE_DEVICES": "", "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
        self.assertIn("nothing was checked", self.run_checks(status=77))
        replay = "source env.sh && gradsync replay traces/densenet121.jsonl --backend mpi --compute none"
        subprocess.run(["bash", "-c", replay], cwd=self.folder, env=self.env, check=True, timeout=200)

    def test_checks_pass_as_on_one_gpu_and_leave_one_archive(self):
        self.replace("count-gpus", "echo 1")
        names = ["collectives", "flat_trainer", "from_nccl", "suite_1"]
        output = self.run_checks("--limit", "120", *names, status=0)
        self.assertEqual(verdicts(output), [("ok", name) for name in names])
        self.assertTrue(output.endswith("4 passed, 0 failed, 0 skipped\n"))
        self.assertEqual([path.name for path in self.out.iterdir()], ["gpu-check.tar.gz"])
        logs = self.logs()
        self.assertEqual(logs["summary.txt"], output)
        self.assertIn("rank 0 over nccl", logs["flat_trainer.log"])
        self.assertNotIn("rank 1", logs["flat_trainer.log"])

    def test_every_filter_of_the_suite_names_tests(self):
        filters = re.findall(r"[\w*]+\.\*(?:/\w+)?", (self.folder / "checks.sh").read_text())
        self.assertGreater(len(filters), 3)
        for pattern in filters:
            script = f"source env.sh && mpirun -n 1 suite --gtest_list_tests '--gtest_filter={pattern}'"
            self.assertIn("/nccl", subprocess.check_output(["bash", "-c", script], cwd=self.folder, text=True), pattern)

    def test_everything_runs_in_order_with_the_kernels_first_and_speed_last(self):
        for program in ("kernels", "gradsync", "mpirun", "python3", "compute-sanitizer"):
            self.replace(program, 'echo "$@" over nccl:')
        listed = re.findall(r"(\w+):\d+", self.run_checks("--help", status=0))
        self.assertEqual(verdicts(self.run_checks(status=0)), [("ok", name) for name in listed])
        self.assertEqual(listed[:2], ["kernels", "replay"])
        self.assertEqual(listed, sorted(listed, key=lambda name: name.startswith("speed_")))

    def test_a_hang_costs_only_its_own_limit_and_leaves_no_process(self):
        self.replace("kernels", HANG)
        self.replace("gradsync", "echo fine")
        checks = self.folder / "checks.sh"
        checks.write_text(re.sub(r" kernels:\d+", " kernels:2", checks.read_text()))
        output = self.run_checks("kernels", "replay", status=1)
        self.assertEqual(verdicts(output), [("FAILED", "kernels"), ("ok", "replay")])
        self.assertIn("still running after its 2 s", output)
        self.assertIn("started", self.logs()["kernels.log"])
        self.assert_child_ended()

    def test_the_total_cuts_the_checks_off_and_keeps_time_for_speed(self):
        self.replace("kernels", "sleep 100")
        self.replace("python3", "echo a row")
        output = self.run_checks("--total", "12", "kernels", "replay", "speed_launch", status=1)
        self.assertEqual(verdicts(output), [("cut off", "kernels"), ("not run", "replay"), ("ok", "speed_launch")])
        self.assertRegex(output, r"a row\n.*/run kernels replay\n1 passed, 0 failed, 2 skipped")

    def test_an_interrupted_run_still_leaves_its_archive(self):
        self.replace("kernels", HANG)
        with subprocess.Popen([self.folder / "run", "kernels"], env=self.env, stdout=subprocess.DEVNULL) as run:
            child = self.out / "child"
            self.assertTrue(eventually(lambda: child.exists() and child.read_text()))
            run.terminate()
            self.assertEqual(run.wait(20), 1)
        self.assertIn("kernels.log", self.logs())
        self.assert_child_ended()

    def test_training_on_the_cpu_is_a_failure(self):
        self.replace("flat_trainer", "echo rank 0 over mpi: fine")
        self.assertIn("it did not use NCCL", self.run_checks("flat_trainer", status=1))

    def test_nccls_log_does_not_overwrite_the_checks_log(self):
        self.replace("kernels", 'echo before; echo NCCL WARN >"${NCCL_DEBUG_FILE/\\%p/$$}"; exit 3')
        self.assertIn("status 3\nbefore\nNCCL WARN", self.run_checks("kernels", status=1))

    def test_the_wrappers_ranks_get_different_host_ids_only_when_they_share_a_gpu(self):
        torchrun = """
            [[ $1 == -m ]] || exit 0
            while [[ $1 != --no-python ]]; do shift || exit; done
            for rank in 0 1; do LOCAL_RANK=$rank "$2" bash -c 'echo "${NCCL_HOSTID-none}"'; done"""
        self.replace("python3", torchrun)
        for gpus, ids in ((1, ["gpu-check-0", "gpu-check-1"]), (2, ["none", "none"])):
            self.replace("count-gpus", f"echo {gpus}")
            self.run_checks("adapter", status=0)
            self.assertEqual(self.logs()["adapter.log"].split(), ids)

    def test_what_compute_sanitizer_finds_is_a_failure(self):
        if not shutil.which("compute-sanitizer", path=self.env["PATH"]):
            self.assertEqual(verdicts(self.run_checks("memcheck", status=0)), [("skipped", "memcheck")])
        self.replace("compute-sanitizer", '[[ $* != "--tool memcheck --error-exitcode 1 kernels" ]]')
        self.assertEqual(verdicts(self.run_checks("memcheck", status=1)), [("FAILED", "memcheck")])

    def test_a_missed_target_is_printed_and_a_broken_benchmark_fails(self):
        self.replace("python3", "echo MISSED; exit 1")
        self.assertIn("MISSED", self.run_checks("speed_kernels", status=0))
        self.replace("python3", "echo Traceback >&2; exit 1")
        self.assertIn("Traceback", self.run_checks("speed_kernels", status=1))

    def test_bad_usage_is_rejected(self):
        for arguments in (["kernel"], ["--limit", "0"], ["--total"]):
            self.run_checks(*arguments, status=2)
