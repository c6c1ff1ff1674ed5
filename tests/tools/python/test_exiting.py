"""How a whole program ends: a rank that exits, raises or is killed, and a forked child that exits before its parent.

SIMULATED is the package on the simulated device.
"""

import os
import sys
import time
import unittest

from whole_programs import MPIRUN, TORCHRUN, ProgramTest, run


class Exiting(ProgramTest):
    def test_a_rank_that_exits_first_says_that_it_waits_and_lets_the_other_finish(self):
        program = """
            gradsync.init(options=gradsync.GroupOptions(timeout=3)).barrier()
            if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
                while "rank 1 has ended, and has waited 2 s" not in open("errors").read():
                    time.sleep(0.05)
                say("saved")
        """
        with_errors_in_a_file = [
            *MPIRUN[:-1],
            "--timeout",
            "150",
            "sh",
            "-c",
            'exec "$@" 2>>errors',
            "sh",
            sys.executable,
        ]
        self.assert_prints(run(with_errors_in_a_file, program), "saved")

    def test_an_exception_on_one_rank_reaches_the_other_long_before_the_timeout(self):
        # The abort may reach rank 0 while it is still finishing `init`.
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

    def test_a_failure_that_all_ranks_have_handled_is_a_clean_exit_however_slowly_python_ends(self):
        program = """
            class Slow:
                def __del__(self, sleep=time.sleep, write=os.write):
                    sleep(3)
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
            with gradsync.init() as group, gradsync.Reducer(group, [gradsync.Parameter("w", (1,))]) as reducer:
                gradient = np.from_dlpack(reducer.gradient(0))
                for status in (0, 1):
                    reducer.begin()
                    gradient[:] = 1 + 2 * group.rank
                    if os.fork() == 0:
                        gradient[:] = 0
                        try:
                            reducer.mark_ready(0)
                        except gradsync.UsageError:
                            del gradient
                            sys.exit(status)
                        os._exit(2)
                    assert os.waitstatus_to_exitcode(os.wait()[1]) == status
                    reducer.mark_ready(0)
                    reducer.finish()
                    say("mean", gradient[0])
        """
        self.assert_prints(run(MPIRUN, program), "mean 2.0\n" * 4)

    def test_forked_children_can_collect_or_run_a_model_whose_gradients_were_too_large_to_copy(self):
        program = """
            import gc, torch
            from gradsync.torch import DistributedDataParallel, default_group
            class Samples(torch.utils.data.Dataset):
                def __len__(self):
                    return 2
                def __getitem__(self, index):
                    global model
                    model = None
                    gc.collect()
                    return torch.full((2100,), 1.0 + 2 * default_group().rank)
            model = DistributedDataParallel(torch.nn.Linear(2100, 2100, bias=False))
            for epoch in range(2):
                for batch in torch.utils.data.DataLoader(Samples(), num_workers=2, multiprocessing_context="fork"):
                    model.zero_grad(set_to_none=False)
                    model(batch).sum().backward()
                    say("mean", model.module.weight.grad.unique().tolist())

            model = DistributedDataParallel(torch.nn.Linear(2100, 2100))
            model.module.register_buffer("count", torch.zeros(1))
            model(torch.ones(2100)).sum().backward()
            if os.fork() == 0:
                model(torch.ones(2100))
                sys.exit(0)
            say("status", os.wait()[1])
        """
        result = run(MPIRUN, program, OMP_NUM_THREADS="1")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertCountEqual(result.stdout.splitlines(), ["mean [2.0]"] * 8 + ["status 0"] * 2)
        self.assertNotIn("Exception ignored", result.stderr)

    @unittest.skipUnless("SIMULATED" in os.environ, "needs NCCL")
    def test_under_torchrun_a_survivor_can_save_if_it_handles_sigterm(self):
        program = """
            import signal
            signals = []
            signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
            try:
                group = gradsync.init(gradsync.local_rank(), gradsync.GroupOptions(timeout=10))
                group.barrier()
                if group.rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                group.barrier()
            except gradsync.GroupError:
                for _ in range(1000):
                    if signals:
                        say("saved after SIGTERM")
                        break
                    time.sleep(0.05)
        """
        result = run(TORCHRUN, program, PYTHONPATH=os.environ["SIMULATED"])
        self.assertNotEqual(result.returncode, 0)
        self.assertIn("saved after SIGTERM", result.stdout, result.stderr)
