import contextlib
import json
import os
import pty
import subprocess

from command import PROGRAM, TRACES, CommandTest, gradsync

# Checking costs elements x ranks^2, so each trace of over 100M elements plays at only one of the two world sizes.
WORLD_SIZES = {"gpt2": [2], "bert-unused-pooler": [2], "llama-135m-bf16": [3]}


class RealTraces(CommandTest):
    def test_all_replay_right_with_one_collective_a_bucket(self):
        traces = sorted(TRACES.glob("*.jsonl"))
        self.assertEqual(len(traces), 6)
        for trace in traces:
            header = json.loads(trace.read_text().partition("\n")[0])
            for ranks in WORLD_SIZES.get(trace.stem, [2, 3]):
                with self.subTest(trace=trace.name, ranks=ranks):
                    report = self.replay(trace, "--ranks", ranks, "--compute", "none")
                    expected = len(report["buckets"]) + header.get("find_unused_parameters", False)
                    self.assertEqual((report["ranks"], report["collectives_per_step"]), (ranks, expected))
                    if trace.stem == "resnet50":
                        self.assert_buckets_of_pytorchs_resnet(self.replay(trace, "--compute", "none", "--ddp-buckets"))

    def assert_buckets_of_pytorchs_resnet(self, report):
        elements = [bucket["elements"] for bucket in report["buckets"]]
        self.assertEqual(elements, [2_049_000, 7_875_584, 6_563_840, 6_637_568, 2_431_040])
        self.assertEqual(report["gradient_bytes"], 4 * sum(elements))

    def test_simulated_hosts(self):
        words = [PROGRAM, "replay", str(TRACES / "densenet121.jsonl"), "--backend", "mpi", "--compute", "none"]
        hosts = [["-n", "2", "env", f"GRADSYNC_HOST_ID={host}", "GRADSYNC_LOG=info", *words] for host in "ab"]
        command = ["mpirun", *hosts[0], ":", *hosts[1]]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertRegex(result.stderr, r"rank 3.*4 ranks on 2 hosts")


class BeyondTheAllreduce(CommandTest):
    def test_shards_wires_and_hooks_are_checked_with_accumulation_and_uneven_data(self):
        passes = [
            {"step": 0, "sync": False, "forward_us": 20_000, "ready": [[1, 10]]},
            {"step": 1, "forward_us": 20_000, "weight": 3, "ready": [[1, 10, [1, "inf"] + [0] * 600], [0, 20]]},
            {"step": 2, "rank": 1, "ready": [[0, 20]]},
        ]
        trace = self.trace(passes, step_agreement=True, find_unused_parameters=True)
        for options in (
            "--wire-dtype int8",
            "--wire-dtype f16 --sharded",
            "--wire-dtype int8 --sharded --shard-rule whole-parameters --overlap-forward --storage staged",
            "--comm-hook",
        ):
            with self.subTest(options=options):
                report = self.replay(trace, "--ranks", 3, "--steps", 1, "--warmup", 2, *options.split())
                self.assertGreaterEqual(report["iteration_ms"], 40 + report["step_ms"])
        self.assert_rejected(gradsync("replay", trace, "--overlap-forward"), "--sharded")

    def test_sparse_rows_are_replayed_dumped_and_recorded(self):
        table = {"name": "table", "shape": [10**9, 4], "dtype": "bf16", "sparse_rows": 100}
        passes = [
            {"step": 0, "sync": False, "ready": [[0, 1, None, 60]]},
            {"step": 1, "ready": [[0, 1, [1, 2], [5, 5, 7]]]},
            {"step": 1, "rank": 1, "ready": [[0, 1, None, []]]},
        ]
        recorded = self.folder / "recorded"
        trace = self.trace(passes, version=2, parameters=[table])
        report = self.replay(trace, "--dump", self.folder, env={"GRADSYNC_TRACES": str(recorded)})
        self.assertEqual(report["sparse_bytes"], 62 * (8 + 4 * 2))
        self.assertIn(b'"shape":[122,4]', (self.folder / "step-1.rank-0.safetensors").read_bytes())
        self.assertEqual(self.replay(*recorded.iterdir())["sparse_bytes"], 63 * (8 + 4 * 2))
        self.assertIn("backward", gradsync("inspect", trace).stdout)
        too_many = self.trace(passes, version=2, parameters=[table | {"sparse_rows": 62}])
        self.assert_rejected(gradsync("replay", too_many), "trace.jsonl:3", "63 rows")


class Output(CommandTest):
    def test_help_and_version(self):
        self.assertIn("replay", gradsync("--help").stdout)
        self.assertIn("--bucket-mb", gradsync("replay", "--help").stdout)
        self.assertRegex(gradsync("--version").stdout, r"^gradsync \d+\.\d+\.\d+")

    def test_the_table_and_nothing_else(self):
        result = gradsync("replay", self.trace(), "--bucket-mb", "0.001")
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        self.assertRegex(
            result.stdout, r"bucket +size +ready +launched +started +done +bandwidth\n +0 +3.9 KiB .*\n +1 "
        )
        times = "".join(rf"{name} +[\d.]+ ms.*\n" for name in ("step", "exposed", "iteration"))
        self.assertRegex(result.stdout, times + "RIGHT: 0 wrong of 4,000 elements")

    def test_a_terminal_gets_a_progress_line(self):
        reader, writer = pty.openpty()
        subprocess.run([PROGRAM, "replay", self.trace()], stdout=subprocess.DEVNULL, stderr=writer, check=True)
        os.close(writer)
        with os.fdopen(reader, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            shown = terminal.read(4096)
        self.assertIn(b"step 1 of 1", shown)

    def test_names_stay_text(self):
        names = ['a"b\\', "\x1b[31m\n权重"]
        report = self.replay(self.trace(names=names), "--dump", self.folder / "dump")
        self.assertEqual(report["buckets"][0]["parameters"], names[::-1])
        blob = (self.folder / "dump" / "step-0.rank-1.safetensors").read_bytes()
        self.assertLessEqual(set(names), set(json.loads(blob[8 : 8 + int.from_bytes(blob[:8], "little")])))
        failed = gradsync("replay", self.trace([{"step": 0, "ready": [[0, 1]]}], names, name=names[1]))
        self.assertEqual(failed.returncode, 1)
        self.assertNotIn("\x1b", failed.stdout + failed.stderr)

    def test_the_traces_time_passes_unless_compute_is_none(self):
        trace = self.trace([{"step": 0, "ready": [[1, 10], [0, 400_000]]}])
        for compute in ("sleep", "spin"):
            report = self.replay(trace, "--compute", compute, "--time-scale", "0.25")
            self.assertAlmostEqual(report["step_ms"] - report["exposed_ms"], 150, delta=50.1)
        report = self.replay(trace, "--compute", "none")
        self.assertLess(report["step_ms"] - report["exposed_ms"], 100)

    def test_steps_cycle_through_the_trace(self):
        self.replay(self.trace(), "--steps", 3, "--warmup", 1, "--ranks", 1, "--dump", self.folder / "dump")
        self.assertEqual(len(list((self.folder / "dump").iterdir())), 4)


class BadInput(CommandTest):
    def test_options(self):
        for option in (["--ranks", "0"], ["--storage", "disk"], ["--timeout", "nan"], ["--steps", "1.5"], ["--nope"]):
            self.assert_rejected(gradsync("replay", self.trace(), *option), option[0])
        self.assert_rejected(gradsync(), "replay")
        self.assert_rejected(gradsync("replay"), "TRACE")
        self.assert_rejected(gradsync("replay", self.trace(), "--flight-records", "/dev/null/x"), "--flight-records")

    def test_a_malformed_trace_is_named_once_with_line_and_cause(self):
        result = gradsync("replay", self.trace([{"step": 0, "ready": []}, {"step": 1, "ready": [[7, 0]]}]))
        self.assert_rejected(result, "trace.jsonl:3", "parameter index")
        self.assertEqual(len(result.stderr.splitlines()), 1)
        self.assert_rejected(gradsync("replay", self.folder / "absent"), "absent", "No such file")
        self.assert_rejected(gradsync("replay", self.trace([])), "trace.jsonl:2", "no pass")

    def test_a_rank_without_a_line(self):
        passes = [{"step": step, "rank": rank, "ready": [[0, 1], [1, 1]]} for step, rank in ((0, 0), (0, 1), (1, 0))]
        self.assert_rejected(gradsync("replay", self.trace(passes)), "trace.jsonl:4", "rank 1", "step 1")

    def test_gradients_that_no_memory_holds(self):
        trace = self.trace(
            [{"step": 0, "ready": [[0, 1]]}], parameters=[{"name": "w", "shape": [1 << 43], "dtype": "f32"}]
        )
        self.assert_rejected(gradsync("replay", trace, "--backend", "mpi"), "memory")

    def test_nccl_without_gpus_is_no_silent_fallback(self):
        result = gradsync("replay", self.trace(), "--backend", "nccl", env={"CUDA_VISIBLE_DEVICES": ""})
        self.assert_rejected(result, "NCCL")
