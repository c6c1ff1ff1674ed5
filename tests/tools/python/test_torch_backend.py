"""Compares the backend "gradsync" of torch.distributed with Gloo. Every rank runs this, under mpirun."""

import contextlib
import itertools
import time
import unittest
from datetime import timedelta

import gradsync
import torch
import torch.distributed as dist
import torch.distributed.nn
from torch.distributed import ReduceOp
from torch_ranks import GROUP, RANK, needs_recent_torch, wrap
from torch_ranks import setUpModule as setUpModule

SIZE = GROUP.size
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
REALS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
DTYPES = [*REALS, *INTEGERS, torch.bool, torch.complex64, torch.int16]


def values(dtype, rank=RANK, shape=(2 * SIZE, 3)):
    """Small whole numbers, whose sums and products are exact in every dtype."""
    numbers = torch.randint(4, shape, generator=torch.Generator().manual_seed(rank))
    return (numbers + 1j * numbers.flip(0) if dtype.is_complex else numbers).to(dtype)


def transposed(tensor):
    return tensor.t().contiguous().t()


@contextlib.contextmanager
def own_group(**options):
    group = dist.new_group(backend="gradsync", **options)
    try:
        yield group
    finally:
        GROUP.barrier()
        dist.destroy_process_group(group)


class Backend(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.group = dist.new_group(backend="gradsync", timeout=timedelta(seconds=60))
        cls.addClassCleanup(dist.destroy_process_group, cls.group)

    def assert_equal(self, ours, expected):
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)

    def test_reductions_are_those_of_gloo_for_each_dtype_and_operator(self):
        arithmetic = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        cases = [*itertools.product(REALS + INTEGERS, arithmetic), (torch.complex64, ReduceOp.SUM)]
        cases += itertools.product(INTEGERS, [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR])
        cases += itertools.product([torch.bool], [ReduceOp.MIN, ReduceOp.MAX, ReduceOp.PRODUCT, ReduceOp.BOR])
        for (dtype, op), layout in itertools.product(cases, (torch.clone, transposed)):
            dist.all_reduce(expected := values(dtype), op)
            dist.all_reduce(ours := layout(values(dtype)), op, self.group)
            self.assert_equal(ours, expected)
            if not dtype.is_complex:
                dist.reduce(ours := layout(values(dtype)), 1, op, self.group, async_op=True).wait()
                self.assert_equal(ours, expected if RANK == 1 else values(dtype))
                dist.reduce_scatter_tensor(part := expected.new_empty(2, 3), layout(values(dtype)), op, self.group)
                self.assert_equal(part, expected.chunk(SIZE)[RANK])
                rows = [2 * SIZE - SIZE + 1] + [1] * (SIZE - 1)
                part = expected.new_empty(rows[RANK], 3)
                dist.reduce_scatter(part, list(layout(values(dtype)).split(rows)), op, self.group)
                self.assert_equal(part, expected.split(rows)[RANK])

    def test_an_average_and_a_sum_of_booleans(self):
        for dtype in (torch.float64, torch.int64, torch.int8):
            dist.all_reduce(mean := torch.tensor(100 + 2 * RANK, dtype=dtype), ReduceOp.AVG, self.group)
            self.assertEqual(mean.item(), 99 + SIZE)
        dist.all_reduce(flags := torch.tensor([True, RANK == 1, False]), group=self.group)
        self.assertEqual(flags.view(torch.uint8).tolist(), [1, 1, 0])

    def test_data_of_any_dtype_and_layout_is_moved(self):
        for dtype, layout in itertools.product(DTYPES, (torch.clone, transposed)):
            everyone, own = [values(dtype, rank) for rank in range(SIZE)], layout(values(dtype))
            options = {"group": self.group}

            def empties(layout=layout, own=own):
                return [layout(torch.empty_like(own)) for _ in range(SIZE)]

            dist.broadcast(result := own.clone(), 1, **options)
            self.assert_equal(result, everyone[1])
            dist.all_gather(result := empties(), own, **options)
            self.assert_equal(result, everyone)
            dist.all_gather_into_tensor(result := layout(torch.cat(empties())), own, **options)
            self.assert_equal(result, torch.cat(everyone))
            dist.gather(own, result := empties() if RANK == 1 else None, 1, **options)
            self.assert_equal(result, everyone if RANK == 1 else None)
            dist.scatter(result := empties()[0], list(map(layout, everyone)) if RANK == 1 else None, 1, **options)
            self.assert_equal(result, everyone[RANK])
            dist.all_to_all_single(result := empties()[0], own, **options)
            self.assert_equal(result, torch.cat([one.chunk(SIZE)[RANK] for one in everyone]))
            dist.all_to_all(result := empties(), [own] * SIZE, **options)
            self.assert_equal(result, everyone)
            sent = dist.isend(own, NEXT, **options)
            dist.recv(result := empties()[0], PREVIOUS, **options)
            sent.wait()
            self.assert_equal(result, everyone[PREVIOUS])

    def test_sizes_may_differ_between_ranks_or_be_zero(self):
        dist.all_gather(parts := [torch.empty(rank) for rank in range(SIZE)], torch.ones(RANK), self.group)
        self.assert_equal(parts, [torch.ones(rank) for rank in range(SIZE)])
        sent, received = torch.full((sum(range(SIZE)),), RANK), torch.empty(SIZE * RANK, dtype=torch.int64)
        dist.all_to_all_single(received, sent, [RANK] * SIZE, list(range(SIZE)), self.group)
        self.assert_equal(received, torch.arange(SIZE).repeat_interleave(RANK))
        dist.all_reduce(torch.empty(0), group=self.group)

    def test_objects(self):
        dist.all_gather_object(gathered := [None] * SIZE, {"rank": "x" * RANK}, self.group)
        self.assertEqual(gathered, [{"rank": "x" * rank} for rank in range(SIZE)])
        dist.broadcast_object_list(objects := [RANK, [RANK] * RANK], 1, self.group)
        self.assertEqual(objects, [1, [1]])
        dist.gather_object(RANK, gathered := None if RANK else [None] * SIZE, 0, self.group)
        self.assertEqual(gathered, None if RANK else list(range(SIZE)))
        dist.scatter_object_list(own := [None], None if RANK else ["x" * rank for rank in range(SIZE)], 0, self.group)
        self.assertEqual(own, ["x" * RANK])

    def test_a_sparse_sum_is_that_of_gloo(self):
        expected, ours = (
            values(torch.float32).mul(torch.arange(2 * SIZE)[:, None] % (RANK + 2)).to_sparse(1) for _ in "ab"
        )
        dist.all_reduce(expected)
        dist.all_reduce(ours, group=self.group)
        self.assert_equal(ours.to_dense(), expected.to_dense())

    def test_tensors_that_autograd_or_inference_mode_has_made(self):
        weight = torch.ones(2, 2, requires_grad=True)
        dist.broadcast(weight, 0, self.group)
        sum(torch.distributed.nn.all_gather(weight * (RANK + 1), self.group)).sum().backward()
        self.assert_equal(weight.grad, torch.full((2, 2), SIZE * (RANK + 1.0)))
        with torch.inference_mode():
            dist.all_reduce(total := torch.ones(2, 3).t(), group=self.group, async_op=True).wait()
        self.assert_equal(total, torch.full((3, 2), float(SIZE)))

    def test_functional_collectives_and_pytorchs_own_ddp_call_it_from_cpp(self):
        from torch.distributed import _functional_collectives as functional

        own = torch.full((SIZE,), RANK + 1.0)
        self.assertEqual(functional.all_reduce(own, "max", self.group).tolist(), [SIZE] * SIZE)
        self.assertEqual(functional.all_gather_tensor(own[:1], 0, self.group).tolist(), list(range(1, SIZE + 1)))
        self.assertEqual(functional.reduce_scatter_tensor(own, "min", 0, self.group).tolist(), [1])
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=self.group)
        model(own[:1]).backward()
        self.assertAlmostEqual(model.module.weight.grad.item(), (SIZE + 1) / 2, 5)

    def test_asynchronous_work_does_not_wait_for_the_other_ranks(self):
        for issue in (
            lambda: dist.all_reduce(torch.ones(1), group=self.group, async_op=True),
            lambda: dist.all_gather(list(torch.ones(SIZE, 1)), torch.ones(1), self.group, async_op=True),
            lambda: dist.barrier(self.group, async_op=True),
        ):
            if RANK == 0:
                work = issue()
                future = work.get_future()
                self.assertEqual((work.is_completed(), future.done()), (False, False))
                with self.assertRaises(gradsync.GroupTimeoutError):
                    work.wait(timedelta(milliseconds=5))
            GROUP.barrier()
            if RANK != 0:
                future = (work := issue()).get_future()
            future.wait()
            self.assertTrue(work.is_completed())

    def test_the_future_is_done_once_the_work_has_been_waited_for(self):
        for asks_first in (True, False) * 30:
            work = dist.all_reduce(torch.ones(1), group=self.group, async_op=True)
            future = work.get_future() if asks_first else None
            work.wait()
            self.assertEqual((future or work.get_future()).value()[0].item(), SIZE)

    def test_a_result_arrives_though_nobody_waits_for_it(self):
        dist.all_reduce(plain := torch.ones(4), group=self.group, async_op=True)
        dist.all_reduce(copied := torch.ones(2, 2).t(), group=self.group, async_op=True)
        dist.barrier(self.group)
        self.assertEqual((plain.sum().item(), copied.sum().item()), (4 * SIZE, 4 * SIZE))

    def test_collectives_of_callbacks_keep_their_order_on_a_slow_rank(self):
        def again(future):
            time.sleep(0.02 * RANK)
            return dist.all_reduce(future.value()[0], group=self.group, async_op=True).get_future().wait()[0]

        def chain(value):
            return dist.all_reduce(torch.tensor([value]), group=self.group, async_op=True).get_future().then(again)

        futures = [chain(value) for value in (1, 10, 100)]
        self.assertEqual([future.wait().item() for future in futures], [value * SIZE**2 for value in (1, 10, 100)])

    def test_a_callback_may_wait_for_a_later_future(self):
        # The other ranks come late, so that rank 0's callback runs on the future's thread.
        GROUP.barrier() if RANK != 0 else None
        works = [dist.all_reduce(torch.ones(1), group=self.group, async_op=True) for _ in range(2)]
        first, second = (work.get_future() for work in works)
        total = first.then(lambda done: done.value()[0] + second.wait()[0])
        GROUP.barrier() if RANK == 0 else None
        self.assertEqual(total.wait().item(), 2 * SIZE)

    def test_a_wrapper_keeps_its_place_behind_an_asynchronous_barrier(self):
        model = wrap(torch.nn.BatchNorm1d(1), process_group=self.group)
        for _ in range(20):
            barrier = dist.barrier(self.group, async_op=True)
            model(torch.randn(2, 1)).sum().backward()
            barrier.wait()
        self.assertEqual(model.module.bias.grad.item(), 40)

    def test_coalesced_collectives_have_ended_after_their_wait(self):
        tensors = [torch.ones(1), torch.ones(2)]
        time.sleep(0.05 * RANK)
        with dist._coalescing_manager(self.group, torch.device("cpu"), async_ops=True) as batch:
            for tensor in tensors:
                dist.all_reduce(tensor, group=self.group)
        batch.wait()
        self.assertEqual(torch.cat(tensors).tolist(), [SIZE] * 3)

    def test_a_first_receive_ends_when_its_peer_aborts(self):
        with own_group() as group:
            if RANK == 0:
                self.assertRaisesRegex(gradsync.GroupError, "rank 1 aborted", dist.recv, torch.ones(1), 1, group)
            elif RANK == 1:
                group.abort()

    def test_messages_are_matched_by_tag_and_hold_nothing_up(self):
        large, results = torch.full((1 << 20,), float(RANK)), [torch.empty(1 << 20) for _ in range(3)]
        early = dist.irecv(results[2], PREVIOUS, self.group, tag=2)
        dist.barrier(self.group)
        sends = [dist.isend(large + tag, NEXT, self.group, tag) for tag in (0, 1)]
        for tag in (1, 0):
            dist.recv(results[tag], PREVIOUS, self.group, tag)
        dist.send(large + 2, NEXT, self.group, tag=2)
        for work in (early, *sends):
            work.wait()
        self.assertEqual([result.unique().item() for result in results], [PREVIOUS + tag for tag in range(3)])
        batch = [
            dist.P2POp(dist.irecv, results[0], NEXT, self.group),
            dist.P2POp(dist.isend, large, PREVIOUS, self.group),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        self.assertEqual(results[0].unique().item(), NEXT)

    def test_a_message_of_another_size_is_an_error(self):
        sent = dist.isend(torch.ones(3), NEXT, self.group)
        with self.assertRaisesRegex(gradsync.UsageError, f"rank {PREVIOUS} has sent 12 bytes, .* into 8"):
            dist.recv(torch.ones(2), PREVIOUS, self.group)
        sent.wait()

    def test_a_mismatch_is_named_also_through_a_future(self):
        with own_group() as group:
            future = dist.all_reduce(torch.ones(3 if RANK else 2), group=group, async_op=True).get_future()
            with self.assertRaisesRegex(RuntimeError, "allreduce .sum. of 2 f32"):
                future.then(lambda done: done.value()[0]).wait()

    def test_a_straggler_is_named(self):
        with own_group(timeout=timedelta(seconds=2)) as group:
            if RANK != 1:
                with self.assertRaisesRegex(gradsync.GroupTimeoutError, "rank 1") as caught:
                    dist.all_reduce(torch.ones(1), group=group)
                self.assertEqual(caught.exception.culprits, [1])

    @needs_recent_torch("monitored_barrier rejects any backend but Gloo")
    def test_a_monitored_barrier_names_who_is_absent(self):
        with own_group() as group:
            dist.monitored_barrier(group)
            GROUP.barrier()
            if RANK != 1:
                with self.assertRaisesRegex(gradsync.GroupError, r"ranks \[1\] have not reached"):
                    dist.monitored_barrier(group, timedelta(seconds=0.5))
