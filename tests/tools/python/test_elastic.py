"""Elastic jobs in Python, under `gradsync run`."""

import os
import re
import sys
from pathlib import Path
from unittest import mock

import gradsync
from whole_programs import ProgramTest, run

EXAMPLE = Path(__file__).resolve().parents[3] / "tools/examples/train_elastic.py"
# `strike` is true in the first process that calls it with that name.
STRIKE = """
import contextlib, signal
def strike(name):
    with contextlib.suppress(FileExistsError):
        return os.mkdir(name) is None
def die():
    os.kill(os.getpid(), signal.SIGKILL)
"""


def launcher(ranks, restarts=10):
    return [os.environ["GRADSYNC"], "run", "-n", str(ranks), "--restarts", str(restarts), sys.executable]


class WithNumPy(ProgramTest):
    def test_arrays_bytes_and_forward_state_outlive_a_kill_and_an_exception(self):
        program = """
job = gradsync.ElasticJob()
reducer = gradsync.Reducer(job.group, [gradsync.Parameter("w", (1,))], op="sum")
gradient, weight, forwards, steps = np.from_dlpack(reducer.gradient(0)), np.zeros(1, "f4"), np.zeros(1), bytearray()
job.keep(reducer)
job.keep(weight)
job.keep_forward_state(forwards)
job.keep_bytes(lambda: bytes(steps), steps.__init__)
for turn in job.steps(1000):
    with turn:
        forwards += 1
        if (turn.step, turn.rank) == (3, 0) and strike("killed"):
            die()
        reducer.begin()
        gradient[0] = turn.batch
        reducer.mark_ready(0)
        reducer.finish()
        job.commit()
        weight += gradient
        if (turn.step, turn.rank) == (6, 1) and strike("raised"):
            raise KeyError("no such sample")
        steps.append(250 - turn.step)
        if turn.step == 9:
            job.end_early()
if job.reports:
    say(weight[0], forwards[0], list(steps), job.progress)
"""
        result = run(launcher(3), STRIKE + program)
        self.assert_prints(result, f"435.0 10.0 {list(range(250, 240, -1))} (10, 30)\n")
        self.assertIn("rank 1 was lost (it raised KeyError: 'no such sample')", result.stderr)

    def test_progress_is_that_of_a_whole_step_and_a_loop_that_was_left_reports_nothing(self):
        with gradsync.ElasticJob(first_step=5) as job:
            for turn in job.steps(9):
                with turn:
                    self.assertEqual(job.progress, (5, 5))
                    job.commit()
                    self.assertRaisesRegex(gradsync.UsageError, "not over", lambda: job.progress)
                self.assertEqual(job.progress, (6, 6))
                break
            self.assertRaisesRegex(gradsync.UsageError, "end_early", lambda: job.reports)

    def test_a_step_outside_its_turn_is_rejected(self):
        with gradsync.ElasticJob() as job, self.assertRaisesRegex(gradsync.UsageError, "with turn:"):
            list(job.steps(2))


class WithPyTorch(ProgramTest):
    def test_the_example_ends_with_the_same_bits(self):
        # Rank 0 is killed in backward, which loses its BatchNorm statistics, and rank 1 raises in the scheduler.
        program = f"""
import runpy, torch
example = runpy.run_path({str(EXAMPLE)!r})
load, scheduler = example["load_batch"], torch.optim.lr_scheduler.CosineAnnealingLR
def load_batch(number):
    inputs, labels = load(number)
    if number == 100 and strike("backward"):
        inputs.requires_grad_().register_hook(lambda _: die())
    return inputs, labels
def step(self, step=scheduler.step):
    step(self)
    if self.last_epoch == 200 and os.environ["RANK"] == "1" and strike("scheduler"):
        raise OSError("the disk is full")
example["main"].__globals__["load_batch"], scheduler.step = load_batch, step
example["main"]()
"""
        calm, disturbed = run(launcher(2), EXAMPLE), run(launcher(2), STRIKE + program)
        self.assert_prints(calm, "hash")
        self.assert_prints(disturbed, calm.stdout)
        self.assertEqual(re.findall(r"rank (\d) was lost", disturbed.stderr), ["0", "1"])

    def test_what_a_new_rank_would_lack_is_rejected(self):
        import gradsync.torch
        import torch

        net = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for registered, words in (((), "optimiser has not been registered"), ((optimizer,), "has a scheduler")):
            with self.assertRaisesRegex(gradsync.UsageError, words), gradsync.torch.ElasticJob() as job:
                job.register(net, *registered)
                for turn in job.steps(1):
                    with turn:
                        optimizer.step()
            torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    def test_a_scaler_and_accumulation_survive_a_repeated_step(self):
        import gradsync.torch
        import torch

        def commit(handle, commit=gradsync._core.elastic_commit):
            if errors:
                raise errors.pop()
            commit(handle)

        errors = []

        @mock.patch.object(gradsync._core, "elastic_commit", commit)
        def train(lost_steps, fused):
            torch.manual_seed(0)
            net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9, fused=fused)
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            scaler = torch.amp.GradScaler("cpu", growth_interval=2)
            with gradsync.torch.ElasticJob(options=gradsync.GroupOptions(log_level="off")) as job:
                model = job.register(net, optimizer, scheduler, scaler, compute_norm=True)
                for turn in job.steps(6):
                    with turn:
                        for _ in range(2):
                            factor = float("inf") if turn.step == 3 else 1
                            scaler.scale(model(torch.randn(8, 4)).square().mean() * factor).backward()
                        if not fused:
                            scaler.unscale_(optimizer)
                        if turn.step in lost_steps:
                            model.eval()
                            errors.append(gradsync.GroupError(f"step {lost_steps.pop(0)} is lost"))
                        scaler.step(optimizer)
                        scaler.update()
                        scheduler.step()
                        optimizer.zero_grad()
            return net.state_dict(), scheduler.get_last_lr(), optimizer.param_groups[0]["lr"], scaler.state_dict()

        for fused in (False, True):
            torch.testing.assert_close(train([1, 3], fused), train([], fused), rtol=0, atol=0)
