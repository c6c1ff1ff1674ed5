"""inspect, predict and tune."""

import json
import re

from command import TRACES, CommandTest, gradsync

RESNET = TRACES / "resnet50.jsonl"
LINK = ["--bandwidth", 10, "--latency", 20]


class Tuning(CommandTest):
    def ask(self, *arguments):
        result = gradsync(*arguments, "--json")
        self.assertEqual(result.returncode, 0, result.stderr)
        return json.loads(result.stdout)

    def advice(self, trace):
        return " ".join(self.ask("inspect", trace)["advice"])

    def test_inspect_has_the_plan_that_the_reducer_comes_to(self):
        for options in ([], ["--bucket-mb", 4]):
            trace = TRACES / "densenet121.jsonl"
            played = self.replay(trace, "--backend", "mpi", "--compute", "none", *options)
            found = self.ask("inspect", trace, *options)
            self.assertEqual(
                [one["parameters"] for one in found["buckets"]], [one["parameters"] for one in played["buckets"]]
            )
            self.assertEqual(found["dtypes"], {"f32": {"parameters": 364, "bytes": played["gradient_bytes"]}})

    def test_advice_on_real_models(self):
        self.assertRegex(self.advice(TRACES / "gpt2.jsonl"), r'wte.weight" \(.*\) holds the last bucket back.*tied')
        self.assertRegex(self.advice(TRACES / "bert-unused-pooler.jsonl"), "pooler.* never gets a gradient")
        self.assertIn("unused in some passes", self.advice(TRACES / "switch-moe.jsonl"))
        self.assertNotIn("unused", self.advice(RESNET))
        self.assertIn("nothing is ever unused", self.advice(self.trace(find_unused_parameters=True)))
        self.assertIn("Turn it on", self.advice(self.trace([{"step": 0, "ready": [[0, 1]]}])))

    def test_inspect_finds_the_straggler_and_unstable_hook_orders(self):
        def ready(step, rank):
            return [[0, 10], [1, 20]] if (step, rank) == (2, 1) else [[1, 10], [0, 5020 if rank == 2 else 20]]

        trace = self.trace([{"step": s, "rank": r, "ready": ready(s, r)} for s in range(4) for r in range(3)])
        found = self.ask("inspect", trace)
        self.assertEqual(found["late_rank"], {"rank": 2, "steps": 4, "by_ms": 5})
        self.assertEqual(found["order"], {"passes": 12, "differs_across_steps": 1, "differs_across_ranks": 1})
        self.assertIn("Rank 2 ends backward last in 4 of 4 steps", gradsync("inspect", trace).stdout)

    def test_predict_says_what_it_is_and_answers_to_each_option(self):
        self.assertRegex(gradsync("predict", RESNET).stdout, "This is a prediction.*an assumed")
        slow = ["predict", RESNET, *LINK, "--net-bandwidth", 1, "--time-scale", 0.01]
        report = self.ask(*slow)
        self.assertEqual(report["basis"], "within a host, 20 us and 10 GB/s; between hosts, 0 us and 1 GB/s")
        self.assertEqual([row["ranks"] for row in report["rows"]], [2**n for n in range(1, 15)])
        efficiencies = [row["efficiency"] for row in report["rows"]]
        self.assertEqual(efficiencies, sorted(efficiencies, reverse=True))

        def communication(*options):
            return self.ask(*slow, *options)["rows"][0]["communication_ms"]

        whole = 25_557_032 * 4 / 1e6 * 2 * 63 / 64
        self.assertAlmostEqual(communication("--ranks", 64), whole)
        self.assertAlmostEqual(communication("--hosts", 16, "--ranks-per-host", 4), whole)
        self.assertAlmostEqual(communication("--ranks", 64, "--wire-dtype", "bf16", "--sharded"), whole / 4)
        self.assertLess(communication("--ranks", 64, "--hosts", 1), whole / 5)
        self.assertGreater(communication("--ranks", 2, "--bucket-mb", 1), communication("--ranks", 2))

    def test_a_narrower_wire_pays_only_where_sending_holds_the_step_up(self):
        def pays(*options):
            wires = self.ask("predict", RESNET, *options)["rows"][0]["wire_types"]
            return [wire for wire, verdict in wires.items() if verdict["pays"]]

        slow = ["--net-bandwidth", 0.1, "--ranks", 16]
        self.assertEqual(pays(*slow, "--hosts", 16), ["bf16", "int8"])
        self.assertEqual(pays(*slow, "--hosts", 2), ["bf16"])
        self.assertEqual(pays("--ranks", 16, "--hosts", 16), [])
        for command in ("inspect", "predict"):
            output = gradsync(command, RESNET, "--ranks", 2, "--wire-dtype", "int8").stdout
            self.assertRegex(output, "int8 .*would not pay .*within a host")

    def test_a_tuned_plan_is_what_replay_and_predict_then_use(self):
        plan = self.folder / "plan.json"
        tuned = self.ask("tune", RESNET, *LINK, "--time-scale", 0.05, "-o", plan)
        self.assertFalse(tuned["kept_default"])
        self.assertLess(tuned["tuned"]["exposed_ms"], tuned["default"]["exposed_ms"] / 2)
        self.assertEqual(
            self.replay(RESNET, "--plan", plan, "--backend", "mpi", "--compute", "none")["buckets"], tuned["buckets"]
        )
        row = self.ask("predict", RESNET, *LINK, "--time-scale", 0.05, "--plan", plan)["rows"][0]
        self.assertEqual(row["step_ms"], tuned["tuned"]["step_ms"])
        for command in ("replay", "inspect", "predict"):
            self.assert_rejected(gradsync(command, TRACES / "gpt2.jsonl", "--plan", plan), "another model", '"fc.')

    def test_tune_uses_the_cost_models_world_size_and_ignores_one_slow_size(self):
        def tuned(tiny_us):
            times = [{"size_bytes": size, "time_us": us} for size, us in [(8, tiny_us), (1024, 20), (1e8, 9000)]]
            model = {"format": "gradsync-cost-model", "version": 1}
            link = {"source": "", "ranks": 16, "hosts": 2, "noise": 0, "times": times}
            (self.folder / "model.json").write_text(json.dumps(model | {"between_hosts": link}))
            return self.ask("tune", RESNET, "--model", self.folder / "model.json", "-o", self.folder / "plan.json")

        self.assertEqual(tuned(20)["ranks"], 16)
        self.assertEqual(tuned(5000), tuned(20))

    def measured_on(self, hosts):
        times = [{"size_bytes": size, "time_us": 20 * hosts**0.4 + size / 1e4} for size in (8, 1e6, 1e9)]
        link = {"source": f"{hosts} hosts", "ranks": 4 * hosts, "hosts": hosts, "times": times}
        path = self.folder / f"{hosts}.json"
        path.write_text(json.dumps({"format": "gradsync-cost-model", "version": 1, "between_hosts": link}))
        return ["--model", path]

    def test_only_a_size_that_has_not_been_measured_has_a_range(self):
        saved = self.folder / "saved.json"
        command = ["predict", RESNET, "--time-scale", 0.02, "--ranks", "8,32,256,4096"]
        report = self.ask(*command, *self.measured_on(64), *self.measured_on(2), "--save-model", saved)
        self.assertEqual([row["measured"] for row in report["rows"]], [True, False, True, False])
        for row in report["rows"]:
            for name in ("communication_ms", "step_ms", "efficiency"):
                low, high = row[f"{name.removesuffix('_ms')}_range{'_ms' * name.endswith('_ms')}"]
                self.assertTrue(low == row[name] == high if row["measured"] else low < row[name] < high, (name, row))
        self.assertIn("with 4096 ranks on 1,024 hosts", report["next_measurement"])
        self.assertEqual((json.loads(saved.read_text())["version"], self.ask(*command, "--model", saved)), (2, report))

    def test_a_saved_assumption_gives_way_to_a_measurement(self):
        saved, command = self.folder / "saved.json", ["predict", RESNET, "--ranks", "2,8"]
        self.ask("predict", RESNET, "--save-model", saved)
        measured = self.measured_on(2)
        self.assertEqual(self.ask(*command, "--model", saved, *measured), self.ask(*command, *measured))

    def test_assumed_costs_give_two_digits(self):
        table = gradsync("predict", RESNET, "--time-scale", 0.05).stdout.split("efficiency\n")[1].split("\n\n")[0]
        figures = [figure for row in table.splitlines() for figure in re.findall(r"[\d.]+", row)[2:]]
        self.assertEqual(max(len(figure.replace(".", "").strip("0")) for figure in figures), 2)

    def test_a_tuned_plan_does_no_harm_at_a_size_that_has_not_been_measured(self):
        plan, job = self.folder / "plan.json", ["--ranks", 2048, "--time-scale", 0.02]
        for trace in TRACES.glob("*.jsonl"):
            self.ask("tune", trace, *job, *self.measured_on(2), "-o", plan)
            truth = ["predict", trace, *job, *self.measured_on(512)]
            tuned, default = (self.ask(*truth, *flags)["rows"][0]["step_ms"] for flags in (["--plan", plan], []))
            self.assertLessEqual(tuned, 1.02 * default, trace.stem)

    def test_the_buckets_of_ddp_are_a_flag_away(self):
        def megabytes(*flags):
            return [round(bucket["bytes"] / 1e6) for bucket in self.ask("inspect", RESNET, *flags)["buckets"]]

        self.assertEqual((megabytes(), megabytes("--ddp-buckets")), ([8, 32, 26, 27, 9, 1], [8, 32, 26, 27, 10]))

    def test_tune_keeps_the_default_where_the_gain_is_noise(self):
        tuned = self.ask("tune", RESNET, "--bandwidth", 1e4, "-o", self.folder / "plan.json")
        self.assertTrue(tuned["kept_default"])
        self.assertEqual(tuned["buckets"], self.ask("predict", RESNET)["buckets"])

    def test_tune_measures_this_machine_and_the_model_can_be_used_again(self):
        model, plan = self.folder / "model.json", self.folder / "plan.json"
        first = self.ask("tune", RESNET, "-o", plan, "--save-model", model)
        self.assertRegex(first["basis"], "gradsync bench over .* with 2 ranks on 1 host, on this machine")
        self.assertEqual(self.ask("tune", RESNET, "-o", plan, "--model", model), first)

    def test_a_model_from_bench(self):
        bench = self.folder / "bench.json"
        bench.write_text(gradsync("bench", "--backend", "mpi", "-b", "4K", "-e", "4M", "--json").stdout)
        trace = self.trace(parameters=[{"name": name, "shape": [1 << 19], "dtype": "f32"} for name in "ab"])
        largest = json.loads(bench.read_text())["rows"][-1]["time_us"] / 1e3
        report = self.ask("predict", trace, "--model", bench, "--ranks", 2)
        self.assertGreaterEqual(report["rows"][0]["communication_ms"], largest)
        self.assertIn("gradsync bench over MPI", report["basis"])
        self.assert_rejected(gradsync("predict", trace, "--model", bench, "--model", bench), "given already")

    def test_bad_input_is_rejected_and_nothing_is_overwritten(self):
        trace = self.trace()
        before = trace.read_text()
        for arguments, words in [
            (["predict", trace, "--ranks", 64, "--hosts", 20], "do not divide"),
            (["predict", trace, "--hosts", 16384], "limit of 16384"),
            (["tune", trace, *LINK, "-o", trace], "would be overwritten"),
            (["inspect", trace, "--report", trace], "would be overwritten"),
            (["replay", trace, "--timeline", trace], "would be overwritten"),
            (["predict", trace, "--save-model", self.folder], "is a folder"),
            (["predict", trace, "--ranks", "2,16385"], "--ranks"),
            (["predict", trace, "--latency", 5], "--bandwidth"),
            (["predict", trace, "--model", self.folder / "none"], "none"),
            (["replay", trace, "--plan", trace], "not a plan"),
            (["inspect", self.folder / "none"], "none"),
        ]:
            self.assert_rejected(gradsync(*arguments), words)
        self.assertEqual((trace.read_text(), list(self.folder.iterdir())), (before, [trace]))
