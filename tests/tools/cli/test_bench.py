"""`gradsync bench`. SIMULATED is the command on the simulated device."""

import json
import os
import statistics
import subprocess
import unittest

from command import PROGRAM, TRACES, CommandTest, gradsync

ALL = ["allreduce", "reduce-scatter", "allgather", "broadcast", "barrier"]
BRIEF = ["-n", "2", "-w", "1", "--runs", "3"]
NAMES = ["a.weight", "a.bias", "b.weight"]


class Bench(CommandTest):
    def bench(self, *arguments, launcher=(PROGRAM,)):
        command = list(map(str, [*launcher, "bench", *arguments, *BRIEF, "--json"]))
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        if result.returncode == 77:
            self.skipTest(result.stderr)
        self.assertEqual(result.returncode, 0, result.stderr)
        report = json.loads(result.stdout)
        self.assertEqual((report["format"], report["version"], report["wrong"]), ("gradsync-bench", 1, 0))
        return report

    def test_the_figures_mean_what_they_do_in_nccl_tests(self):
        report = self.bench(*ALL, "--ranks", 3, "--backend", "mpi", "-b", 8, "-e", "2m", "-f", 512, "-d", "float")
        self.assertEqual((report["ranks"], report["hosts"]), (3, 1))
        sizes = {name: [(r["size_bytes"], r["count"]) for r in report["rows"] if r["what"] == name] for name in ALL}
        self.assertEqual(sizes["allreduce"], [(8, 2), (4096, 1024), (2 << 20, 1 << 19)])
        self.assertEqual(sizes["allgather"], [(4092, 341), (2097144, 174762)])
        self.assertEqual(sizes["barrier"], [(0, 0)])
        factors = dict(zip(ALL, (4 / 3, 2 / 3, 2 / 3, 1, 0), strict=True))
        for row in report["rows"]:
            for times in (row, row["peer"]):
                self.assertEqual(times["time_us"], statistics.median(times["runs_us"]))
                self.assertAlmostEqual(times["algbw"], row["size_bytes"] / times["time_us"] / 1e3)
                self.assertAlmostEqual(times["busbw"], times["algbw"] * factors[row["what"]])
            pairs = zip(row["runs_us"], row["peer"]["runs_us"], strict=True)
            self.assertAlmostEqual(row["peer"]["speedup"], statistics.median(theirs / ours for ours, theirs in pairs))

    def test_mpi_is_no_peer_for_a_16_bit_sum(self):
        report = self.bench(*ALL[:4], "--backend", "mpi", "-b", "3M", "-e", "3M", "-d", "bf16", "--own-memory")
        peers = [row["peer"] and row["peer"]["name"] for row in report["rows"]]
        self.assertEqual(peers, [None, None, "MPI_Allgather", "MPI_Bcast"])

    def test_the_table(self):
        result = gradsync("bench", "--backend", "mpi", "-b", "1K", "-e", "1K", *BRIEF)
        self.assertRegex(result.stdout, r"size +count +type +time +spread +algbw +busbw +wrong \|")
        self.assertRegex(result.stdout, r"\nallreduce +1024 +256 +f32 .* 0 \|.*x\n#\n# RIGHT")

    def test_a_trace_is_timed_beside_both_loops(self):
        for options in (["--storage", "views"], ["--storage", "inplace", "--wire-dtype", "bf16", "--ranks", 3]):
            rows = self.bench("trace", self.trace(names=NAMES), "--backend", "mpi", *options)["rows"]
            self.assertEqual(
                [(row["size_bytes"], row["peer"]["name"][-5:]) for row in rows], [(12000, "layer"), (12000, "ckets")]
            )

    def test_hooks(self):
        rows = self.bench("launch", "--backend", "mpi")["rows"]
        self.assertEqual(
            [(row["what"], bool(row["peer"])) for row in rows], [("quiet hook", False), ("launching hook", True)]
        )

    def test_two_hosts_over_tcp_with_either_wire(self):
        launcher = (TRACES.parent / "peers/two_hosts", "none", 2, PROGRAM)
        for wire in ("f32", "bf16"):
            report = self.bench(
                "trace", TRACES / "densenet121.jsonl", "--backend", "mpi", "--wire-dtype", wire, launcher=launcher
            )
            self.assertEqual((report["ranks"], report["hosts"]), (4, 2))

    @unittest.skipUnless("SIMULATED" in os.environ, "needs NCCL")
    def test_every_mode_on_simulated_nccl(self):
        simulated = {"launcher": (os.environ["SIMULATED"],)}
        rows = self.bench(*ALL, "--ranks", 3, "-b", "6K", "-e", "6K", "-d", "half", **simulated)["rows"]
        self.assertEqual([row["peer"]["name"][:4] for row in rows], ["nccl"] * 5)
        trace = self.trace(names=[f"layer{i // 2}.{i}" for i in range(130)])
        self.assertEqual(len(self.bench("trace", trace, "--storage", "staged", **simulated)["rows"]), 2)
        rows = self.bench("kernels", trace, **simulated)["rows"]
        self.assertEqual([row["what"] for row in rows], ["pack", "unpack", "cast", "sum", "norm"])
        self.assertEqual(self.bench("launch", "--blocking-launches", **simulated)["backend"], "nccl")

    def test_bad_usage_is_rejected(self):
        for arguments, words in [
            (["-b", "1X"], "is not a size"),
            (["-e", "nan"], "is not a size"),
            (["-b", "2M", "-e", "1M"], "more than -e"),
            (["-g", "2"], "give --ranks"),
            (["-c", "0"], "-c"),
            (["-e", "2"], "less than one element"),
            (["all_reduce", "--max-ctas", "65"], "from 1 to 64"),
            (["-f", "1"], "from 2 to"),
            (["-d", "int8"], "is not one of"),
            (["alreduce"], "is not one of"),
            (["-b", "8", "launch"], "excludes"),
            (["trace"], "gradsync bench trace --help"),
            (["trace", self.folder / "absent"], "absent"),
            (["-e", "1024G", "--backend", "mpi"], "of memory"),
        ]:
            with self.subTest(arguments):
                self.assert_rejected(gradsync("bench", *arguments), words)
        self.assert_rejected(
            gradsync("bench", "kernels", self.trace(), env={"CUDA_VISIBLE_DEVICES": ""}), "needs a GPU"
        )
