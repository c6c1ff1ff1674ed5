"""Tests how a process starts, forks and exits. LIFE is the scenarios' program, and BACKENDS lists its backends."""

import os
import subprocess
import unittest

PROGRAM = os.environ["LIFE"]
BACKENDS = os.environ["BACKENDS"].split()
NOTHING_LEFT = "0 requests pending, 0 freed unfinished, 0 sends cancelled, 0 communicators left"
# Ranks in other namespaces cannot use Open MPI's own shared memory.
OVER_LOOPBACK = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}


def run(scenario, ranks, backend="mpi", argument="", *, around=(), options=(), each=(), **env):
    """Run a scenario. `around` prefixes mpirun, and `each` prefixes each rank. Without `ranks`, mpirun is not used."""
    launcher = ["mpirun", "--timeout", "150", *options, "-n", str(ranks)] if ranks else []
    command = [*around, *launcher, *each, PROGRAM, scenario, backend, str(argument)]
    env = os.environ | ({} if ranks else {"OMPI_MCA_ess_singleton_isolated": "1"}) | env
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=200, check=False)


def own_shm(size):
    return ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size={size} none /dev/shm && exec "$@"', "sh"]


OWN_PID_NAMESPACE = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]


def namespaces_are_allowed():
    try:
        return (
            subprocess.run([*OWN_PID_NAMESPACE, *own_shm("1m"), "true"], capture_output=True, check=False).returncode
            == 0
        )
    except FileNotFoundError:
        return False


class LifeTest(unittest.TestCase):
    def assert_says(self, result, words="", times=None):
        self.assertEqual(result.returncode, 0, result.stdout + result.stderr)
        self.assertIn(words, result.stdout)
        if times is not None:
            self.assertEqual(result.stdout.count(words), times, result.stdout)


class TrainingAlone(LifeTest):
    def test_another_launchers_ranks_are_rejected(self):
        for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE", "PMI_RANK"):
            with self.subTest(name):
                self.assert_says(run("report_size", None, **{name: "2"}), f"rejected: make_mpi_group: {name} is 2")

    def test_another_launcher_is_rejected_on_every_backend_in_c_and_after_a_split(self):
        for backend, argument in [(backend, "split") for backend in BACKENDS] + [("mpi", "c")]:
            with self.subTest(backend=backend, argument=argument):
                self.assert_says(run("report_size", None, backend, argument, WORLD_SIZE="2"), "rejected")

    def test_a_launcher_under_an_mpirun_of_one_rank_is_rejected(self):
        self.assert_says(run("report_size", 1, WORLD_SIZE="2"), "rejected")

    def test_a_deliberate_world_size_of_one_is_accepted(self):
        self.assert_says(run("report_size", 2, argument="self"), "size 1", 2)
        self.assert_says(run("report_size", 2, argument="split"), "size 1", 2)
        self.assert_says(run("report_size", None, argument="self", WORLD_SIZE="2"), "size 1")

    def test_variables_that_are_not_this_jobs_world_size_are_ignored(self):
        self.assert_says(run("report_size", 2, RANK="0", WORLD_SIZE="1"), "size 2", 2)
        self.assert_says(run("report_size", None, SLURM_NTASKS="8", SLURM_PROCID="0", RANK="16"), "size 1")


class Fork(LifeTest):
    def test_a_child_has_its_own_copy(self):
        self.assert_says(run("child_writes_and_reads", 2), NOTHING_LEFT, 2)

    def test_memory_that_is_too_large_to_copy_ends_the_child_with_an_explanation(self):
        result = run("child_touches_large_memory", 2)
        self.assert_says(result, NOTHING_LEFT, 2)
        self.assertEqual(result.stderr.count("a forked child has touched"), 4)

    def test_a_childs_calls_are_rejected_and_its_destructors_do_nothing(self):
        for backend in BACKENDS:
            with self.subTest(backend):
                self.assert_says(run("child_calls_and_exits", 2, backend), NOTHING_LEFT, 2)


class StartAndEnd(LifeTest):
    def test_only_the_missing_rank_is_named_and_a_retry_works(self):
        for backend in BACKENDS:
            with self.subTest(backend):
                self.assert_says(run("retry_rendezvous", 3, backend), "still waiting for rank 2\n", 3)

    def test_a_rank_that_has_given_up_is_not_named(self):
        self.assert_says(run("arrive_after_timeout", 2), "not known", 1)

    def test_nothing_is_pending_at_mpi_finalize(self):
        for backend in BACKENDS:
            with self.subTest(backend):
                self.assert_says(run("leave_nothing_pending", 3, backend), NOTHING_LEFT, 3)

    def test_a_failure_cancels_no_send(self):
        self.assert_says(run("leave_nothing_pending", 2, argument="failed"), " 0 sends cancelled", 2)

    def test_the_side_channels_last_message_is_delivered_or_drained(self):
        for size, env in ((10, {}), (60_000, {}), (10, OVER_LOOPBACK)):
            with self.subTest(size=size, env=env):
                self.assert_says(run("deliver_last_message", 3, argument=size, **env), NOTHING_LEFT, 3)

    def test_running_out_of_threads_is_an_error(self):
        self.assert_says(run("run_out_of_threads", 2), "requests pending", 2)


class ARankDies(LifeTest):
    def test_plain_mpirun_kills_the_survivors(self):
        result = run("outlive_a_rank", 2, argument=100)
        self.assertEqual((result.returncode, result.stdout), (137, ""), result.stderr)

    def test_with_recovery_the_survivors_can_save_and_mpirun_reports_success(self):
        result = run("outlive_a_rank", 2, argument=5, options=["--enable-recovery"])
        self.assert_says(result, "saved after")
        self.assertIn("rank 1", result.stdout)


class SharedMemory(LifeTest):
    def test_shared_memory_has_no_file_name(self):
        self.assert_says(run("train_and_split", 2, argument=4), "first memfd, second memfd", 2)

    def test_a_file_size_limit_falls_back_to_mpi_messages(self):
        limited = ["bash", "-c", 'ulimit -f 100; exec "$@"', "-"]
        result = run("train_and_split", 2, argument=4, each=limited, PMIX_MCA_gds="hash", **OVER_LOOPBACK)
        self.assert_says(result, "first private, second private", 2)
        self.assertIn("exchange MPI messages", result.stderr)


@unittest.skipUnless(namespaces_are_allowed(), "needs mount and PID namespaces")
class Containers(LifeTest):
    def test_a_small_dev_shm_does_not_matter(self):
        self.assert_says(
            run("train_and_split", 2, argument=8192, around=own_shm("12m")), "first memfd, second memfd", 2
        )

    def test_separate_dev_shms_do_not_matter(self):
        result = run("train_and_split", 2, argument=4, each=own_shm("64m"), **OVER_LOOPBACK)
        self.assert_says(result, "first memfd, second memfd", 2)

    def test_separate_pid_namespaces_share_dev_shm_until_it_is_nearly_full(self):
        result = run(
            "train_and_split", 2, argument=8192, around=own_shm("32m"), each=OWN_PID_NAMESPACE, **OVER_LOOPBACK
        )
        self.assert_says(result, "first /dev/shm, second private", 2)

    def test_ranks_that_share_only_a_hostname_use_messages(self):
        result = run("train_and_split", 3, argument=4, each=[*OWN_PID_NAMESPACE, *own_shm("64m")], **OVER_LOOPBACK)
        self.assert_says(result, "first private, second private", 3)
        self.assertIn("exchange MPI messages", result.stderr)
