"""The files that the first release stored still open whole. GRADSYNC is the program."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

FILES = Path(__file__).resolve().parent / "files"
RECORDING = sorted(FILES.glob("trace-v1.rank-*.jsonl"))
RESNET = Path(__file__).resolve().parents[2] / "tools/traces/resnet50.jsonl"


def run(*arguments):
    command = [os.environ["GRADSYNC"], *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=200).stdout)


def stored(name):
    return json.loads((FILES / name).read_text())


def times_read_from(name):
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder) / "model.json"
        run("predict", RESNET, "--model", FILES / name, "--ranks", 2, "--save-model", saved)
        return json.loads(saved.read_text())["within_host"]["times"]


class ReleasedFiles(unittest.TestCase):
    def test_the_trace_has_all_its_ranks_passes_and_parameters(self):
        report = run("inspect", *RECORDING)
        self.assertEqual((report["recorded_ranks"], report["steps"], report["accumulating_passes"]), (2, 3, 6))
        self.assertEqual([bucket["parameters"] for bucket in report["buckets"]], [["é b"], ["w"], ["s"]])
        self.assertEqual((report["gradient_bytes"], report["backward_ms"]), (1200024, 0.0099))

    def test_the_trace_replays(self):
        report = run("replay", *RECORDING, "--backend", "mpi", "--compute", "none")
        self.assertEqual((report["wrong"], report["collectives_per_step"]), (0, 4))

    def test_the_plan_gives_its_buckets(self):
        report = run("inspect", RESNET, "--plan", FILES / "plan-v1.json")
        planned = [[entry["name"] for entry in bucket["parameters"]] for bucket in stored("plan-v1.json")["buckets"]]
        self.assertEqual([bucket["parameters"] for bucket in report["buckets"]], planned)

    def test_the_cost_model_gives_its_times(self):
        self.assertEqual(times_read_from("cost-model-v1.json"), stored("cost-model-v1.json")["within_host"]["times"])

    def test_the_bench_report_gives_its_times(self):
        measured = [{key: row[key] for key in ("size_bytes", "time_us")} for row in stored("bench-v1.json")["rows"]]
        self.assertEqual(times_read_from("bench-v1.json"), measured)
