"""The package without PyTorch. Every rank runs this, under mpirun."""

import gc
import json
import tempfile
import time
import unittest
import weakref
from pathlib import Path

import gradsync
import numpy as np
from gradsync import GroupOptions, Parameter, Reducer, UsageError

OPTIONS = GroupOptions(timeout=30)


class Package(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.group = gradsync.init(options=OPTIONS)
        cls.rank, cls.size = cls.group.rank, cls.group.size
        cls.own, cls.mean = cls.rank + 1.0, (cls.size + 1) / 2

    def assert_all(self, tensor, value):
        np.testing.assert_array_equal(np.from_dlpack(tensor), value)

    def test_collectives_and_point_to_point(self):
        group, ranks = self.group, np.arange(self.size)
        a, b = np.full((2, 3), self.own, np.float32), np.array([self.rank])
        group.allreduce([a, b], "max")
        self.assertEqual((a[1, 2], b[0]), (self.size, self.size - 1))
        gathered, exchanged = np.empty(self.size, np.int16), np.empty(self.size, np.int16)
        group.allgather(np.array([self.rank], np.int16), gathered)
        self.assert_all(gathered, ranks)
        group.alltoall(gathered, exchanged)
        self.assert_all(exchanged, self.rank)
        share = np.empty(1)
        work = group.reduce_scatter(ranks * 1.0, share, "mean", scale=2, wait=False)
        work.wait()
        self.assertTrue(work.done())
        self.assert_all(share, 2 * self.rank)
        if self.rank < 2:
            (group.send if self.rank == 0 else group.recv)(share, 1 - self.rank)
            self.assert_all(share, 0)
        group.barrier()

    def test_an_extended_timeout_for_a_block_or_a_barrier(self):
        with gradsync.init(options=GroupOptions(timeout=3)) as group:
            if self.rank == 0:
                with group.extended_timeout(3600):
                    time.sleep(4)
            group.barrier()
            time.sleep(4 * (self.rank == 0))
            group.barrier(timeout=3600)
            with self.assertRaisesRegex(UsageError, "positive"):
                group.barrier(timeout=0)

    def test_a_device_by_name(self):
        with gradsync.init("cpu", OPTIONS) as group:
            self.assertEqual((group.size, group.device), (self.size, None))
        with self.assertRaisesRegex(UsageError, "works on the CPU and CUDA"):
            gradsync.init("mps")
        with self.assertRaisesRegex(UsageError, "NCCL needs a CUDA device"):
            gradsync.nccl_group("cpu")

    def test_a_plan_file(self):
        buckets = [{"parameters": [{"name": name, "elements": 2, "dtype": "f32"}]} for name in "ab"]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "plan.json")
            path.write_text(json.dumps({"format": "gradsync-plan", "version": 1, "buckets": buckets}))
            with Reducer(self.group, [Parameter(name, (2,)) for name in "ab"], plan_file=path) as reducer:
                self.assertEqual(reducer.plan(), [[0], [1]])

    def test_replicas_of_any_dtype(self):
        state = [np.zeros(3), np.array([self.rank == 1]), np.full(2, 1j * self.rank)]
        self.assertEqual(self.group.compare_replicas(state), (1, [1] if self.size > 2 else [0, 1]))
        self.group.broadcast(state, 1)
        self.assertIsNone(self.group.compare_replicas(state))
        self.assertEqual((state[1][0], state[2][1]), (True, 1j))

    def test_a_tensor_that_cannot_be_reduced_is_rejected_with_the_reason(self):
        for tensor, words in [
            (np.zeros((4, 4))[:, :2], "not contiguous"),
            (np.zeros(2, complex), "complex128"),
            (np.zeros(2, bool), "bool8"),
            ([1.0], "not a tensor"),
        ]:
            with self.assertRaisesRegex(UsageError, words):
                self.group.allreduce(tensor)
        with self.assertRaisesRegex(UsageError, "'avg' is not one of"):
            self.group.allreduce(np.zeros(1), "avg")
        with self.assertRaises(BufferError):
            self.group.allreduce(np.frombuffer(b"read-only", np.uint8))

    def test_every_storage(self):
        for storage in ("views", "inplace", "staged"):
            mine = np.zeros((2, 5), np.float32)
            parameters = [Parameter("w", (2, 5), gradient=mine if storage == "inplace" else None)]
            with Reducer(self.group, parameters, storage=storage, compute_norm=True, record_timings=True) as reducer:
                gradient = mine if storage == "staged" else np.from_dlpack(reducer.gradient(0))
                reducer.begin()
                gradient[:] = self.own
                reducer.mark_ready(0, mine if storage == "staged" else None)
                step = reducer.finish()
                self.assert_all(step.gradient(0), self.mean)
                self.assertAlmostEqual(step.norm().value, self.mean * 10**0.5)
                self.assert_all(reducer.norm_buffer(), [step.norm().value, 0])
                self.assertEqual((step.reduced, step.number, step.collectives, step.used(0)), (True, 0, 2, True))
                self.assertEqual(step.statistics().buckets[0].size_bytes, 40)
            with self.assertRaisesRegex(UsageError, "closed"):
                reducer.begin()
            del reducer, step
            gc.collect()
            self.assert_all(gradient, self.mean)

    def test_sharding_and_step_agreement(self):
        parameters = [Parameter("w", (1000,)), Parameter("b", (), "f64")]
        with Reducer(
            self.group,
            parameters,
            sharded=True,
            step_agreement=True,
            find_unused_parameters=True,
            plan=[[1], [0]],
            wire_dtype="bf16",
        ) as reducer:
            gradient, own = np.from_dlpack(reducer.gradient(0)), reducer.shard(0)
            if self.rank == 0:
                reducer.begin(step=9, weight=4)
                gradient[:] = 257
                reducer.mark_unused(1)
                reducer.mark_ready(0)
            step = reducer.finish() if self.rank == 0 else reducer.join()
            self.assertEqual((step.number, step.total_weight, step.used(1), reducer.plan()), (9, 4, False, [[1], [0]]))
            weights = np.zeros(1000)
            weights[own] = gradient[own]
            reducer.allgather_shards([weights, None])
            self.assert_all(weights, 256)
            self.assertFalse(reducer.abandon().reduced)
            self.assertIsNone(reducer.join())

    def test_collectives_of_unequal_counts(self):
        group, ranks = self.group, range(self.size)
        own, parts = np.full(self.rank, self.rank), [np.zeros(rank, np.int64) for rank in ranks]
        group.allgatherv(own, parts)
        self.assertEqual([part.tolist() for part in parts], [[rank] * rank for rank in ranks])
        copies = [np.zeros_like(own) for _ in ranks]
        group.alltoallv(parts, copies)
        self.assert_all(np.stack(copies), self.rank)
        group.reduce(parts, root=1)
        group.scatter(parts if self.rank == 1 else None, own, root=1)
        group.gather(own, parts if self.rank == 0 else None)
        self.assert_all(parts[-1], (self.size - 1) * (self.size if self.rank < 2 else 1))
        received = np.zeros(1, np.int8)
        before, after = (self.rank - 1) % self.size, (self.rank + 1) % self.size
        group.send_recv([(np.array([-self.rank], np.int8), after)], [(received, before)])
        self.assert_all(received, -before)

    def test_sparse_rows_and_the_eight_bit_wire(self):
        parameters = [Parameter("table", (1000, 2), sparse_rows=4), Parameter("w", (300,))]
        with Reducer(self.group, parameters, wire_dtype="i8", op="sum", record_timings=True) as reducer:
            reducer.begin()
            with self.assertRaisesRegex(UsageError, r"has the shape \(2,\)"):
                reducer.mark_ready(0, rows=(np.arange(3), np.ones((2, 3), np.float32)))
            reducer.mark_ready(0, rows=(np.full(2 * self.rank, 7), np.ones((2 * self.rank, 2), np.float32)))
            np.from_dlpack(reducer.gradient(1))[:] = 127
            reducer.mark_ready(1)
            step = reducer.finish()
            indices, values = map(np.from_dlpack, step.rows(0))
            self.assert_all(step.gradient(1), 127 * self.size)
            self.assertLess(step.statistics().wire_bytes, 400)
        del reducer, step
        gc.collect()
        self.assertEqual((indices.tolist(), values.tolist()), ([7], [[self.size * (self.size - 1)] * 2]))

    def test_a_communication_hook_and_its_exception(self):
        def largest(bucket, group):
            shapes.append(np.from_dlpack(bucket.gradients[0]).shape)
            group.allreduce(bucket.buffers, "max")
            if self.rank == 0 and len(shapes) == 2:
                return 1 / 0 if storage == "views" else bucket.buffers[0]

        for storage in ("views", "inplace"):
            shapes, mine = [], np.zeros((2, 5), np.float32)
            parameters = [Parameter("w", (2, 5), gradient=mine if storage == "inplace" else None)]
            with gradsync.init(options=OPTIONS) as group:
                reducer = Reducer(group, parameters, storage=storage, comm_hook=gradsync.CommHook("max", largest))
                reducer.begin()
                np.from_dlpack(reducer.gradient(0))[:] = self.own
                reducer.mark_ready(0)
                self.assert_all(reducer.finish().gradient(0), self.size)
                self.assertEqual(shapes, [(2, 5)])
                cause = r"ZeroDivisionError.*test_package.py:\d+" if storage == "views" else "returned a ndarray"
                with self.assertRaisesRegex(gradsync.GroupError, "rank 0.*" + cause):
                    reducer.begin()
                    reducer.mark_ready(0)
                    reducer.finish()
                    group.barrier()
                reducer.close()

    def test_a_reducer_whose_hook_refers_to_it_can_be_collected(self):
        holder = []
        holder.append(Reducer(self.group, [], comm_hook=gradsync.CommHook("cycle", holder.count)))
        reference = weakref.ref(holder[0])
        del holder
        gc.collect()
        self.assertIsNone(reference())

    def test_a_split_an_allocation_a_log_and_a_flight_record(self):
        lines = []
        options = GroupOptions(timeout=30, log_level="info", log_sink=lambda *line: lines.append(line))
        with gradsync.mpi_group(options=options) as group, group.split(self.rank) as alone:
            self.assertEqual((alone.size, alone.backend, alone.device), (1, "mpi", None))
            shared = np.from_dlpack(group.allocate((3, 2), "i32"))
            shared += 1
            group.allreduce(shared)
            with tempfile.TemporaryDirectory() as folder:
                self.assertIn("allreduce (sum) of 6 i32", Path(group.write_flight_record(folder)).read_text())
        self.assert_all(shared, self.size)
        self.assertEqual(lines[0][:2], ("info", self.rank))
