"""`gradsync run` with shell scripts as ranks: what they are given, and how the job ends."""

import os
import pty
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from command import PROGRAM, CommandTest, alive, free_port_pair, gradsync, wait_until

# Leaves a child, an orphan in a session of its own, and the rank itself, whose ids it writes to a file in $1.
FAMILY = """
sleep 60 & child=$!
orphan=$(setsid sleep 60 >/dev/null & echo $!)
echo $$ $child $orphan > "$1/new$RANK" && mv "$1/new$RANK" "$1/pids$RANK"
"""


class Starting(CommandTest):
    def variables(self, *flags, env=None):
        """Returns the environment of each local rank."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        result = gradsync("run", *flags, "sh", "-c", 'env -0 > "$1/$LOCAL_RANK"', "-", folder, env=env)
        self.assertEqual(result.returncode, 0, result.stderr)
        ranks = [path.read_text().split("\0")[:-1] for path in sorted(folder.iterdir())]
        return [dict(entry.split("=", 1) for entry in entries) for entries in ranks]

    def test_a_job_of_its_own_inside_another_launchers_gets_a_warning(self):
        result = gradsync("run", "--standalone", "-n", 1, "true", env={"SLURM_STEP_NUM_TASKS": "2"})
        self.assertEqual(result.returncode, 0)
        self.assertIn("without --nnodes", result.stderr)

    def test_the_variables_on_one_host(self):
        outer = dict.fromkeys(
            ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID", "TORCHELASTIC_USE_AGENT_STORE"], "7"
        )
        kept = {"SLURM_JOB_ID": "12", "OMPI_MCA_pml": "ob1"}
        first, second = self.variables("-n", 2, env=outer | kept | {"RANK": "7", "WORLD_SIZE": "8"})
        self.assertEqual(second, first | {"RANK": "1", "LOCAL_RANK": "1"})
        expected = {"RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"} | kept
        self.assertEqual({name: first[name] for name in expected}, expected)
        self.assertEqual(outer.keys() & first.keys(), set())
        self.assertRegex(first["GRADSYNC_STORE"], rf"^tcp://127\.0\.0\.1:(?!{first['MASTER_PORT']}$)\d+$")
        (other,) = self.variables("-n1")
        for name in ("GRADSYNC_TOKEN", "GRADSYNC_RUN_ID"):
            self.assertNotEqual(first[name], other[name])

    def test_the_variables_on_a_second_host(self):
        flags = ["--nproc_per_node=2", "--nnodes", 3, "--node-rank", 1, "--master-addr", "127.0.0.1"]
        rank = self.variables(*flags)[1]
        names = ["RANK", "WORLD_SIZE", "MASTER_PORT", "GRADSYNC_STORE", "GRADSYNC_TOKEN"]
        self.assertEqual([rank.get(name) for name in names], ["3", "6", "29500", "tcp://127.0.0.1:29501", None])
        self.assertEqual(self.variables(*flags, env={"GRADSYNC_TOKEN": "mine"})[0]["GRADSYNC_TOKEN"], "mine")

    def test_the_master_port_is_the_programs_and_the_next_is_the_stores(self):
        port = free_port_pair()
        program = "import os, socket; socket.create_server(('127.0.0.1', int(os.environ['MASTER_PORT']))).close()"
        result = gradsync("run", "-n", 1, "--master-port", port, sys.executable, "-c", program)
        self.assertEqual(result.returncode, 0, result.stderr)
        with socket.create_server(("127.0.0.1", port + 1)):
            self.assert_rejected(gradsync("run", "-n", 1, "--master-port", port, "true"), str(port + 1), "in use")

    def test_everything_after_the_program_is_its_own(self):
        words = ["-n", "5", "--help", "--", "", "[a,b]", "bench", "++"]
        for mark in ([], ["--"]):
            result = gradsync("run", "-n", 1, *mark, "printf", "<%s>", *words)
            self.assertEqual((result.returncode, result.stdout), (0, "".join(f"<{word}>" for word in words)))

    def test_only_rank_0_reads_the_input(self):
        result = gradsync("run", "-n", 3, "sh", "-c", 'echo "$RANK:$(cat)"', input="data")
        self.assertEqual(sorted(result.stdout.split()), ["0:data", "1:", "2:"])

    def test_a_program_that_cannot_run_is_named_once(self):
        (self.folder / "train.py").touch()
        for program, status, words in (("absent", 127, "No such file"), ("./train.py", 126, "`python ./train.py`")):
            result = gradsync("run", "-n", 4, program, cwd=self.folder, env={"PATH": str(self.folder)})
            self.assertEqual((result.returncode, len(result.stderr.splitlines())), (status, 1), result.stderr)
            self.assertIn(f"cannot run {program}", result.stderr)
            self.assertIn(words, result.stderr)

    def test_bad_usage(self):
        for arguments, words in [
            (["true"], "--nproc-per-node"),
            (["-n", 2], "PROGRAM"),
            (["-n", 2, "--"], "PROGRAM"),
            (["-n", 0, "true"], "from 1 to"),
            (["-n", 2, "--nope", "true"], "--nope"),
            (["-n", 2, "--node-rank", 1, "true"], "not less than --nnodes"),
            (["-n", 2, "--nnodes", 2, "--node-rank", 0, "true"], "--master-addr"),
            (["-n", 2, "--nnodes", 2, "--master-addr", "127.0.0.1", "true"], "--node-rank"),
        ]:
            with self.subTest(arguments):
                self.assert_rejected(gradsync("run", *arguments), words)


class Ending(CommandTest):
    def start(self, script, grace=0.2, before=(), **options):
        """Starts 2 ranks, and returns once each has run FAMILY. Their ids are then in `self.pids`."""
        for path in self.folder.iterdir():
            path.unlink()
        command = [*before, PROGRAM, "run", "-n", "2", "--grace", str(grace), "sh", "-c", script, "-", self.folder]
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        job = self.enterContext(subprocess.Popen(command, text=True, **options))
        self.addCleanup(job.kill)
        files = [self.folder / f"pids{rank}" for rank in (0, 1)]
        wait_until(lambda: all(path.exists() for path in files))
        self.pids = [[int(word) for word in path.read_text().split()] for path in files]
        return job

    def assert_ends(self, job, status):
        output, errors = job.communicate(timeout=30)
        self.assertEqual(job.returncode, status, errors)
        wait_until(lambda: not any(map(alive, self.pids[0] + self.pids[1])))
        return output, errors

    def test_a_signal_to_the_launcher_ends_even_those_that_ignore_it(self):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL):
            with self.subTest(number.name):
                # The tests may themselves run under nohup.
                job = self.start(f"trap '' INT TERM HUP {FAMILY} wait", before=["env", "--default-signal=HUP"])
                job.send_signal(number)
                status = -number if number == signal.SIGKILL else 128 + number
                self.assertEqual(self.assert_ends(job, status), ("", ""))

    def test_ranks_have_time_to_save(self):
        # The loop is done before the file of ids appears, so the signal does not find a child between fork and exec.
        started = 'until [ "$(cat /proc/$child/comm /proc/$orphan/comm | sort -u)" = sleep ]; do sleep 0.01; done\n'
        family = FAMILY.replace("echo $$", started + "echo $$")
        job = self.start(f"trap 'sleep 0.2; echo saved; exit' TERM {family} wait", grace=60)
        job.terminate()
        self.assertEqual(self.assert_ends(job, 143)[0], "saved\n" * 2)

    def test_nohup_is_honoured(self):
        job = self.start(f"{FAMILY} wait", before=["nohup"])
        job.send_signal(signal.SIGHUP)
        job.terminate()
        self.assert_ends(job, 143)

    def test_a_killed_rank_is_named_and_a_stopped_one_ends(self):
        job = self.start(f"{FAMILY} wait")
        os.kill(self.pids[0][0], signal.SIGSTOP)
        os.kill(self.pids[1][0], signal.SIGKILL)
        self.assertEqual(
            self.assert_ends(job, 137)[1], "gradsync: rank 1 was ended by signal 9 (Killed), so the job ends\n"
        )

    def test_the_first_failure_decides_and_survivors_print_their_errors(self):
        script = """
            if [ $RANK = 1 ]; then echo $$ > new && mv new pid; exit 7; fi
            until [ -e pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.01; done
            echo lost rank 1; exit 1"""
        result = gradsync("run", "-n", 2, "sh", "-c", script, cwd=self.folder)
        self.assertEqual((result.returncode, result.stdout), (7, "lost rank 1\n"))
        self.assertEqual(result.stderr, "gradsync: rank 1 exited with status 7, so the job ends\n")

    def test_a_rank_that_succeeds_ends_no_other(self):
        result = gradsync("run", "-n", 2, "--grace", 0, "sh", "-c", "sleep 0.$((3 * RANK)); echo done")
        self.assertEqual((result.returncode, result.stdout), (0, "done\n" * 2))

    def test_rank_0_reads_from_a_terminal_and_ctrl_c_ends_the_job(self):
        keyboard, terminal = pty.openpty()
        self.addCleanup(os.close, keyboard)
        self.addCleanup(os.close, terminal)
        job = self.start(f'{FAMILY} read line && echo "got $line"; wait', before=["setsid", "--ctty"], stdin=terminal)
        os.write(keyboard, b"hello\n")
        self.assertTrue(select.select([job.stdout], [], [], 30)[0])
        self.assertEqual(job.stdout.readline(), "got hello\n")
        os.write(keyboard, b"\x03")
        self.assertEqual(self.assert_ends(job, 130)[1], "")
