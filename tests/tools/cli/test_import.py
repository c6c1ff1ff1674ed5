import gzip
import json
import random
import re
import resource

from command import CommandTest, gradsync
from profiles import HOOK, SHAPES, event, execution_trace, hook, kernel, kineto, step


class Import(CommandTest):
    def save(self, profile, name="profile.json"):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(profile if isinstance(profile, bytes) else json.dumps(profile, indent=1).encode())
        return path

    def load(self, *paths):
        """Returns the shapes in the order of backward, and the passes."""
        result = gradsync("import", *paths, "-o", self.folder / "out.jsonl", "--json")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.report = json.loads(result.stdout)
        self.notices = result.stderr
        self.header, *passes = map(json.loads, (self.folder / "out.jsonl").read_text().splitlines())
        return [parameter["shape"] for parameter in reversed(self.header["parameters"])], passes

    def rejects(self, profile, *words):
        output = self.save(b"earlier", "out.jsonl")
        self.assert_rejected(gradsync("import", self.save(profile), "-o", output), "profile.json", *words)
        self.assertEqual(output.read_text(), "earlier")
        self.assertEqual(len(list(self.folder.iterdir())), 2)

    def test_a_lone_profile_has_the_hosts_times_and_no_rank(self):
        shapes, passes = self.load(self.save(kineto(step(4) + step(5), rank=3, size=8)))
        self.assertEqual(shapes, list(SHAPES))
        ready = [[4 - i, 5 + 100 * i] for i in range(5)]
        self.assertEqual(passes, [{"step": i, "forward_us": 1000, "backward_us": 410, "ready": ready} for i in (0, 1)])
        self.assertEqual([self.report[key] for key in ("steps", "elements", "times")], [2, 71, "host"])
        self.assertIn("rank 3 of 8", self.notices)
        self.replay(self.folder / "out.jsonl", "--backend", "mpi")

    def test_times_follow_the_launches_to_the_device_but_not_to_nccl(self):
        _, (only,) = self.load(self.save(kineto(step(0, on_device=True))))
        self.assertEqual([at for _, at in only["ready"]], [1000, 2000, 3000, 4000, 5000])
        self.assertEqual((only["backward_us"], self.report["times"], self.notices), (5000, "device", ""))

    def test_however_it_was_saved_it_reads_the_same(self):
        events = step(0, on_device=True) + step(1, on_device=True)
        expected = self.load(self.save(kineto(events)))
        random.Random(1).shuffle(events)
        text = json.dumps(kineto(events), indent=1).encode()
        noise = [event("\udcff?", 1, float("nan")), event("ProfilerStep#0", 5, 5, "gpu_user_annotation")]
        for saved in [
            gzip.compress(text),
            b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
            text.replace(b'"tid": 7', b'"tid": "7"'),
            re.sub(rb"(?m)( \d+)(,?)$", rb"\1.0\2", text),
            json.dumps(events + noise, ensure_ascii=False).encode(errors="surrogateescape"),
            json.dumps(kineto(events), sort_keys=True).encode(),
        ]:
            self.assertEqual(self.load(self.save(saved)), expected)

    def test_types_threads_and_hooks_without_a_tensor(self):
        events = [event("ProfilerStep#0", 0.5, 900.25), *hook(10.5, [2], "c10::BFloat16", 1), *hook(20, [], "")]
        events += [*hook(30, [], "double", "thread 2"), *hook(31, [3], "c10::Half", 1)]
        self.assertEqual(self.load(self.save(kineto(events)))[0], [[2], [], [3]])
        self.assertEqual([parameter["dtype"] for parameter in self.header["parameters"]], ["f16", "f64", "bf16"])

    def test_a_step_that_lacks_a_gradient_leaves_it_unused(self):
        _, passes = self.load(self.save(kineto(step(0) + step(1, SHAPES[:1] + SHAPES[2:]))))
        self.assertEqual([index for index, _ in passes[1]["ready"]], [4, 2, 1, 0])
        self.assertTrue(self.header["find_unused_parameters"])
        self.replay(self.folder / "out.jsonl", "--backend", "mpi")

    def test_a_folder_with_some_of_the_ranks_is_renumbered(self):
        for rank, name in [(6, "a.json"), (2, "b.json")]:
            self.save(kineto(step(1) + step(2) + step(rank + 1), rank, 8), f"run/{name}")
        self.save({"learning_rate": 1}, "run/config.json")
        self.save([[1, 2], [{"a": 3}]], "run/table.json")
        _, passes = self.load(self.folder / "run")
        self.assertEqual([(one["step"], one["rank"]) for one in passes], [(0, 0), (0, 1), (1, 0), (1, 1)])
        for words in ("ranks 2, 6 are renumbered from 0", "not every rank has", "config.json"):
            self.assertIn(words, self.notices)
        self.replay(self.folder / "out.jsonl", "--backend", "mpi", "--ranks", 3)

    def test_a_late_rank_is_found_wherever_the_others_wait_for_it(self):
        def steps(extra):
            return [one for n in range(3) for one in step(n) + extra(1.7e15 + 20_000 * n)]

        in_broadcast = [lambda at: [], lambda at: [event("gloo:broadcast", at + 10, 700)]]
        in_allreduce = [lambda at, wait=wait: [event("gloo:all_reduce", at + 1300, wait)] for wait in (200, 900)]
        for ranks, expected in [(in_broadcast, [1000, 300]), (in_allreduce, [1700, 1000])]:
            files = [self.save(kineto(steps(extra), rank, 2), f"{rank}.json") for rank, extra in enumerate(ranks)]
            self.assertEqual([one["forward_us"] for one in self.load(*files)[1][-2:]], expected)

    def test_the_input_of_a_reentrant_checkpoint_is_no_parameter(self):
        at, tensor = 1.7e15 + 1150, {"Input Dims": [[4]], "Input type": ["float"]}
        inside = [event("CheckpointFunctionBackward", at, 200), event("aten::detach", at + 1, 1, **tensor)]
        self.assertEqual(self.load(self.save(kineto(step(0) + inside)))[0], [[10], [10, 4], [4, 4], []])

    def test_every_input_of_a_checkpoint_is_left_out_but_not_a_weight_that_the_model_detaches(self):
        at, sequence = 1.7e15 + 1050, {"Sequence number": 8}
        inputs = {"Input Dims": [[4], [3], [10, 4]], "Input type": ["float", "long int", "float"]}
        events = [event("CheckpointFunction", at - 500, 9, **inputs, **sequence)]
        events.append(event("CheckpointFunctionBackward", at, 300, **sequence))
        for i, shape in enumerate([[4], [10, 4], [4, 4]]):
            events.append(event("aten::detach", at + 1 + i, 1, **{"Input Dims": [shape], "Input type": ["float"]}))
        self.assertEqual(self.load(self.save(kineto(step(0) + events)))[0], [[10], [4, 4], []])

    def test_the_inputs_of_a_checkpoint_in_an_execution_trace(self):
        def node(name, *shapes):
            inputs = {"shapes": shapes, "types": ["Tensor(float)"] * len(shapes)}
            return {
                "name": name,
                "inputs": inputs,
                "attrs": [{"name": "seq_id", "value": 8}, {"name": "tid", "value": 1}],
            }

        nodes = [node("CheckpointFunction", [2], [3]), node("CheckpointFunctionBackward")]
        nodes += [node("aten::detach", shape) for shape in ([2], [3], [4])]
        nodes += [node(HOOK, shape) for shape in ([4], [3], [2], [5])]
        shapes, _ = self.load(self.save({"nodes": [one | {"id": i} for i, one in enumerate(nodes)]}))
        self.assertEqual(shapes, [[4], [5]])

    def forward_us(self, *earlier):
        """Of a step whose forward kernel is launched at once, but runs from 50 ms to 60 ms."""
        launch, work = kernel(90, 60_000, 20)
        events = [event("ProfilerStep#5", 0, 5000), launch, work | {"ts": 50_000, "dur": 10_000}]
        events += [*hook(2000, [4]), *kernel(2002, 80_000, 21), *earlier]
        return self.load(self.save(kineto(events)))[1][0]["forward_us"]

    def test_the_devices_backlog_is_no_part_of_the_first_forward(self):
        for stream in ("stream 7", "stream 8"):
            self.assertEqual(self.forward_us(event("warm_up", 100, 49_900, "kernel", stream, correlation=3)), 10_000)
        self.assertEqual(self.forward_us(), 10_000)
        launch, copy = kernel(50, 50_000, 19)
        self.assertEqual(self.forward_us(launch, copy | {"ts": 60, "dur": 49_940, "tid": "stream 8"}), 60_000)

    def test_a_broadcast_is_known_whatever_its_kernel_is_called(self):
        def forward_us(name, *around, **labels):
            nccl = event(name, 60, 49_940, "kernel", "stream 8", correlation=19, **labels)
            return self.forward_us(kernel(50, 0, 19)[0], nccl, *around)

        generic, annotation = "ncclDevKernel_Generic(ncclDevKernelArgs4K)", event("nccl:broadcast", 40, 20)
        self.assertEqual(forward_us("ncclDevKernel_Broadcast_RING_LL"), 10_060)
        self.assertEqual(forward_us(generic, **{"Collective name": "broadcast"}), 10_060)
        self.assertEqual(forward_us(generic, annotation), 10_060)
        self.assertEqual(forward_us("ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t", annotation), 10_060)
        self.assertEqual(forward_us(generic, event("nccl:all_to_all", 40, 20)), 60_000)

    def test_a_profile_of_fsdp_is_called_that(self):
        for name in ("FullyShardedDataParallel.forward", "FSDP::post_backward_reduce (0)", "nccl:_reduce_scatter_base"):
            self.load(self.save(kineto([*step(0), event(name, 1.7e15 + 1205, 3)])))
            self.assertIn("profile of FSDP", self.notices)

    def test_accumulating_passes_need_not_have_all_the_same_gradients(self):
        again = [event("DistributedDataParallel.forward", 1.7e15 + 5000, 9)]
        again += [one for i, shape in enumerate(SHAPES[1:]) for one in hook(1.7e15 + 6000 + 100 * i, shape)]
        shapes, passes = self.load(self.save(kineto(step(0) + again)))
        self.assertEqual((shapes, len(passes)), (list(SHAPES), 2))

    def test_ddps_map_of_used_parameters_shows_that_it_looks_for_unused_ones(self):
        for length, flag in [(5, True), (7, False)]:
            used = event("gloo:all_reduce", 1.7e15 + 1405, 9, **{"Input Dims": [[length]], "Input type": ["int"]})
            self.load(self.save(kineto([*step(0), used])))
            self.assertEqual((self.header["find_unused_parameters"], "7 parameters" not in self.notices), (flag, flag))

    def test_files_that_do_not_belong_together(self):
        first = self.save(kineto(step(0), 0, 2), "first.json")
        for other, words in [
            (kineto(step(0), 0, 2), "step 0 of rank 0 is in"),
            (kineto(step(0), 1, 4), "another number of ranks"),
            (kineto(step(1), 1, 2), "no step of it"),
            (kineto(step(0, [[7], [8], [9]]), 1, 2), "not replicas"),
        ]:
            self.assert_rejected(gradsync("import", first, self.save(other), "-o", self.folder / "out"), words)

    def test_execution_traces_have_order_and_shapes(self):
        for old in (True, False):
            shapes, passes = self.load(self.save(execution_trace(3, old)))
            self.assertEqual(shapes, list(SHAPES))
            self.assertEqual([one["ready"] for one in passes], [[[4 - i, 0] for i in range(5)]] * 3)
            self.assertIn("no times", self.notices)

    def test_what_is_missing_is_named_with_its_remedy(self):
        self.rejects(kineto([one | {"args": {}} for one in step(0)]), "record_shapes=True")
        self.rejects(kineto([one for one in step(0) if one["name"] != HOOK]), "no gradient events", "torch.profiler")
        self.rejects(kineto([event("ProfilerStep#0", 0, 1), *hook(50, [1])]), "step()")
        self.rejects(kineto(hook(0, [1], "c10::complex<float>")), "complex")
        self.rejects({"nothing": 1}, "export_chrome_trace")

    def test_damaged_files_and_those_past_a_limit(self):
        text = json.dumps(kineto(step(0))).encode()
        self.rejects(b"", "empty")
        self.rejects(text[:-40], "cut short")
        self.rejects(gzip.compress(text)[:-40], "cut short")
        self.rejects(text + text, "something follows")
        self.rejects(b"\x80\x04pickle", "not JSON")
        self.rejects(b"[" * 100_000, "limit of 32")
        self.rejects(gzip.compress(b'["' + b"x" * (70 << 20), 1), "limit of 64 MiB")
        self.rejects(kineto(hook(0, [1 << 30, 1 << 30])), "2^44")
        self.rejects(kineto(hook(0, [-1])), "shape", '"Input Dims"')
        self.rejects(kineto([one | {"dur": "long"} for one in step(0)]), '"dur"')
        self.rejects(kineto(step(0), rank=1.5), '"rank"')
        self.rejects(text.decode().encode("utf-16"), "UTF-16")

    def test_a_profile_in_place_of_a_trace_points_to_import(self):
        profile = self.save(kineto(step(0)))
        for command in ("replay", "inspect", "predict"):
            self.assert_rejected(gradsync(command, profile), profile.name, "gradsync import")

    def test_the_input_is_never_overwritten_and_a_failed_write_leaves_nothing(self):
        profile = self.save(kineto(step(0)))
        before = profile.read_bytes()
        (self.folder / "link").symlink_to(profile)
        for source, output in [(profile, profile), (profile, self.folder / "link"), (self.folder, profile)]:
            self.assert_rejected(gradsync("import", source, "-o", output), "would be overwritten")
        self.assert_rejected(gradsync("import", "-o", profile, self.folder / "other.json"), "is a profile")
        for name, damaged in [("cut.json", before[:-20]), ("cut.json.gz", gzip.compress(before)[:-20])]:
            (self.folder / name).write_bytes(damaged)
            self.assert_rejected(gradsync("import", "-o", self.folder / name, profile), "is a profile")
            self.assertEqual((self.folder / name).read_bytes(), damaged)
            (self.folder / name).unlink()
        self.assert_rejected(gradsync("import", profile, "-o", self.folder / "no/out"), "cannot write")

        def fill_the_disk():
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

        self.assertNotEqual(
            gradsync("import", profile, "-o", self.folder / "out", preexec_fn=fill_the_disk).returncode, 0
        )
        self.assertEqual(sorted(path.name for path in self.folder.iterdir()), ["link", "profile.json"])
        self.assertEqual(profile.read_bytes(), before)
