"""How a replay ends when something happens to its ranks or its machine."""

import gzip
import json
import os
import resource
import signal
import subprocess
import time
from pathlib import Path

from command import PROGRAM, TRACES, CommandTest, alive, gradsync

LONG = ["--backend", "mpi", "--steps", "100000000", "--timeout", "8"]


def descendants(pid):
    children = [int(word) for file in Path(f"/proc/{pid}/task").glob("*/children") for word in file.read_text().split()]
    return children + [pid for child in children for pid in descendants(child)]


def shared_files():
    return set(Path("/dev/shm").glob("gradsync-*"))


class ReplayFailures(CommandTest):
    def setUp(self):
        super().setUp()
        self.files_before = shared_files()

    def assert_no_shared_memory_left(self):
        self.assertLessEqual(shared_files(), self.files_before)

    def start(self, launcher):
        """Starts a job of 3 ranks and waits for its second step. Returns the job and its ranks' process ids."""
        dump = self.folder / f"dump-{time.monotonic_ns()}"
        words = [PROGRAM, "replay", self.trace([{"step": 0, "ready": [[1, 10], [0, 20_000]]}]), "--dump", dump, *LONG]
        command = ["mpirun", "-n", "3", *words] if launcher == "mpirun" else [*words, "--ranks", "3"]
        job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        self.addCleanup(self.assert_no_shared_memory_left)
        self.addCleanup(job.kill)
        while not (dump / "step-1.rank-0.safetensors").exists():
            self.assertIsNone(job.poll())
            time.sleep(0.02)
        ranks = {}
        for pid in descendants(job.pid):
            for variable in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                if variable.startswith(b"OMPI_COMM_WORLD_RANK="):
                    ranks[int(variable.partition(b"=")[2])] = pid
        self.addCleanup(lambda: [os.kill(pid, signal.SIGKILL) for pid in ranks.values() if alive(pid)])
        return job, ranks

    def assert_ends(self, job, ranks):
        errors = job.communicate(timeout=40)[1]
        self.assertNotEqual(job.returncode, 0)
        deadline = time.monotonic() + 10
        while any(map(alive, ranks.values())) and time.monotonic() < deadline:
            time.sleep(0.05)
        self.assertFalse(any(map(alive, ranks.values())))
        return errors

    def test_a_stopped_rank_is_named_first_in_a_warning(self):
        # The jobs wait out their timeouts at the same time.
        jobs = []
        for launcher, stopped in (("mpirun", 2), ("mpirun", 0), ("gradsync", 1)):
            job, ranks = self.start(launcher)
            os.kill(ranks[stopped], signal.SIGSTOP)
            jobs.append((launcher, stopped, job, ranks))
        for launcher, stopped, job, ranks in jobs:
            with self.subTest(launcher=launcher, stopped=stopped):
                errors = self.assert_ends(job, ranks)
                silent = f"rank {stopped} gave no answer"
                self.assertRegex(errors, rf"(?s)warning.*has waited.*: {silent}.*timed out after 8 s.*: {silent}")

    def test_a_rank_that_stops_before_mpi_has_started(self):
        words = [PROGRAM, "replay", self.trace(), "--timeout", "0.1"]
        command = ["mpirun", "-n", "1", *words, ":", "-n", "1", "bash", "-c", "kill -STOP $$"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("MPI_Init is still waiting for a rank", result.stderr)

    def test_another_launchers_processes_do_not_each_run_alone(self):
        for env, words in (
            ({"WORLD_SIZE": "2"}, "RANK is not set"),
            ({"WORLD_SIZE": "2", "RANK": "1"}, "MASTER_ADDR"),
            ({"SLURM_STEP_NUM_TASKS": "2"}, "alone"),
        ):
            with self.subTest(env):
                self.assert_rejected(gradsync("replay", self.trace(), env=env), words)

    def test_a_killed_rank(self):
        job, ranks = self.start("gradsync")
        os.kill(ranks[1], signal.SIGKILL)
        self.assertIn("signal 9", self.assert_ends(job, ranks))

    def test_the_ranks_go_with_the_command(self):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
            with self.subTest(signal=number.name):
                job, ranks = self.start("gradsync")
                job.send_signal(number)
                self.assert_ends(job, ranks)

    def test_shared_memory_that_cannot_be_had_means_chunks_and_one_warning(self):
        words = [PROGRAM, "replay", str(TRACES / "densenet121.jsonl"), "--backend", "mpi", "--compute", "none"]
        limited = ["bash", "-c", 'ulimit -f 20000; exec "$@"', "-", *words]
        command = ["mpirun", "-n", "2", *limited]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertEqual(result.stderr.count("--shm-size"), 1)

    def test_a_failure_leaves_every_ranks_flight_record(self):
        passes = [{"step": 0, "ready": [[1, 1], [0, 2]]}, {"step": 0, "rank": 1, "ready": [[0, 100_000]]}]
        result = gradsync("replay", self.trace(passes), "--flight-records", self.folder / "records")
        self.assertEqual(result.returncode, 1)
        first, second = (json.loads(path.read_text()) for path in sorted((self.folder / "records").iterdir()))
        self.assertEqual(first["error"], second["error"])
        self.assertIn("bucket 0", [entry["purpose"] for entry in first["operations"] if entry["state"] != "done"])
        self.assertEqual(second["operations"][-1]["purpose"], "barrier")

    def test_a_trace_past_a_limit_or_the_memory_is_rejected_under_a_cap(self):
        def cap():
            resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))

        header = self.trace([]).read_bytes()
        bombs = {
            "limit of 64 MiB": gzip.compress(b"0" * 2**24) * 1000,
            "limit of 1024 MiB": gzip.compress(b" " * 2**24 + b"\n") * 1000,
            "not enough memory": gzip.compress(b'{"step": 0, "ready": [' + b"[0,0]," * 10_000_000 + b"[0,0]]}\n", 1),
        }
        for cause, bomb in bombs.items():
            with self.subTest(cause):
                (self.folder / "bomb.gz").write_bytes(gzip.compress(header) + bomb)
                self.assert_rejected(gradsync("replay", self.folder / "bomb.gz", preexec_fn=cap), "bomb.gz:", cause)
        too_large = gradsync(
            "replay", TRACES / "gpt2.jsonl", "--backend", "mpi", "--storage", "inplace", preexec_fn=cap
        )
        self.assert_rejected(too_large, "ulimit")
