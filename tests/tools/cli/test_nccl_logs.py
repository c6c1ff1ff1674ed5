"""Cost models from the output of nccl-tests, as people keep it."""

import gzip
import html
import json
import re

from command import CommandTest, gradsync
from nccl_logs import SIZES, Run

INFO = "node0:70:71 [0] NCCL INFO Channel 00/0 : 1[1] -> 0[0] via P2P 12.5 0.00 0.00"


def on_each_line(change):
    return "".join(change(line) + "\n" for line in Run().lines())


class NcclLogs(CommandTest):
    def predict(self, log, *flags):
        path = self.folder / "nccl.log"
        path.write_bytes(log if isinstance(log, bytes) else log.encode())
        saved = self.folder / "model.json"
        return gradsync("predict", self.trace(), "--model", path, *flags, "--ranks", 2, "--save-model", saved)

    def links(self, log, *flags):
        result = self.predict(log, *flags)
        self.assertEqual(result.returncode, 0, result.stderr)
        self.warnings = result.stderr
        model = json.loads((self.folder / "model.json").read_text())
        return [link for link in map(model.get, ("within_host", "between_hosts")) if link and "nccl-" in link["source"]]

    def assert_reads_as(self, log, run, *flags, share=1e-3):
        (link,) = self.links(log, *flags)
        self.assertEqual((link["ranks"], link["hosts"]), (run.ranks, run.hosts))
        self.assertEqual([time["size_bytes"] for time in link["times"]], list(run.sizes))
        for time in link["times"]:
            self.assertAlmostEqual(time["time_us"] / run.time_us(time["size_bytes"]), 1, delta=share)

    def rejects(self, log, *words, flags=()):
        self.assert_rejected(self.predict(log, *flags), "nccl.log", *words)

    def test_however_it_was_saved_it_reads_the_same(self):
        text = Run().text()
        clean = self.links(text)
        self.assert_reads_as(text, Run())
        self.assertAlmostEqual(clean[0]["noise"], 0.02, delta=1e-3)
        prefixes = [
            "[1,0]<stdout>:",
            " 0: ",
            "[pod/worker-0/nccl] ",
            "2025-01-02T03:04:05.678Z ",
            "12:00:30.25 7 ",
            "> ",
        ]
        for name, saved in {
            "gzip": gzip.compress(text.encode()),
            "Windows": "\ufeff" + text.replace("\n", "\r\n"),
            "PowerShell": text.replace("\n", "\r\n").encode("utf-16"),
            "carriage returns": text.replace("\n", "\r"),
            "Markdown": f"Here is the log, on 2 nodes...\n```console\n{text}```\nRank 0 on top is slow.",
            "Markdown table": on_each_line(lambda line: "| " + " | ".join(line.split()) + " |"),
            "no # or runs of spaces": on_each_line(lambda line: " ".join(line.replace("#", "").split())),
            "no-break spaces": text.replace(" ", "\u00a0").replace("-1", "\u22121"),
            "HTML": "<pre>" + html.escape(text).replace(" ", "&nbsp;").replace("\n", "<br>") + "</pre>",
            "one line": text.replace("\n", " "),
            "colours": on_each_line(lambda line: f"\x1b[36m(worker, pid=12)\x1b[0m{line.strip()}"),
            "Docker": on_each_line(lambda line: json.dumps({"log": line + "\n", "time": "2025-01-02T03:04:05.6Z"})),
            "timestamps after": on_each_line(lambda line: line + "  2025-01-02 03:04:05"),
            "a brace first": "{'job': 'nightly'}\n" + text,
            "stray lines": on_each_line(lambda line: f"{line}\n{INFO}\nepoch 3 12 loss 0.25 0.00 0.00"),
            "messages in rows": re.sub(r"(sum +-1|\.\d\d +0(?= ))", rf"\1{INFO}\n{INFO}\n", text),
            "every line twice": on_each_line(lambda line: f"{line}\n{line}"),
            "no header": "\n".join(Run().devices() + Run().rows()),
            **{prefix: on_each_line(lambda line, prefix=prefix: prefix + line) for prefix in prefixes},
        }.items():
            with self.subTest(name):
                self.assertEqual(self.links(saved), clean)

    def test_every_version_and_placement(self):
        for run in [Run(style="2019"), Run(style="per-iteration"), Run(2, 1), Run(2, 2), Run(round_robin=True)]:
            self.assert_reads_as(run.text(), run)
        self.assert_reads_as(Run(2160, 540).text(), Run(2160, 540))
        self.assert_reads_as(Run(4, 1, style="2017").text(), Run(4, 1), share=0.02)

    def test_the_cpus_time_is_not_taken_for_the_allreduces(self):
        self.assert_reads_as(Run(style="cputime").text(), Run(sizes=SIZES[9:]), share=0.05)
        self.assert_reads_as(Run(style="cputime").json(), Run(), share=0.01)
        self.rejects(Run(style="cputime").text().replace("cputime", "time"), "-C 1")

    def test_json_output(self):
        for gpus_per_process in (1, 8):
            self.assert_reads_as(Run().json(gpus_per_process), Run())
        self.assert_reads_as(Run(8, 1).json(8), Run(8, 1))
        self.assert_reads_as(Run().json()[:-30], Run(sizes=SIZES[:-1]))
        self.rejects(Run().json().replace('"size": 16,', '"size": "16",'), 'results[1]: "size" must be a number')
        self.rejects(Run(2, 1, "sendrecv").json(), "another collective")

    def test_a_shortened_device_list(self):
        for run in (Run(), Run(8, 1), Run(64, 8), Run(round_robin=True)):
            lines = run.devices()
            for listed in (
                lines[1:],
                lines[:-1],
                [*lines[:2], "...", *lines[-2:]],
                [*lines[: run.ranks // 2 + 1], "…"],
            ):
                self.assert_reads_as(run.text(listed), run)
        self.assert_reads_as(Run().text().replace("node1 device  3", f"no{INFO}\nde1 device  3"), Run())
        self.assert_reads_as(re.sub(r"device .*", "...", Run().text()), Run())
        self.assert_reads_as(re.sub(r"node\d", "masked", Run().text()), Run())

    def test_masked_hosts_whose_ranks_each_see_one_gpu(self):
        masked = re.sub(r"node\d device +\d", "masked device 0", Run().text())
        self.assertNotIn("node", masked)
        self.assert_reads_as(masked, Run())
        self.rejects(re.sub(r"device 0 \[.*?\]", "device 0 [0x07]", masked), "same host and GPU", "--model-hosts")

    def test_what_the_log_does_not_show_is_asked_for(self):
        self.rejects(Run().text([]), "missing", "the 16 ranks", "--model-hosts")
        self.rejects(Run().text(Run().devices()[:8]), "incomplete", "--model-hosts")
        self.assert_reads_as(Run().text([]), Run(), "--model-hosts", 2)
        large = Run(2160, 540)
        for listed in ([], [*large.devices()[:2000], "..."]):
            self.rejects(large.text(listed), "--model-ranks")
            self.assert_reads_as(large.text(listed), large, "--model-ranks", 2160, "--model-hosts", 540)
        self.rejects(Run().text([]), "that of 16 ranks", flags=("--model-ranks", 8, "--model-hosts", 2))
        self.rejects(Run(8, 1).text(Run().devices()), "lists 16 ranks", "that of 8 ranks")

    def test_each_flag_belongs_to_the_model_before_it(self):
        other = self.folder / "other.log"
        other.write_text(Run(4, 1).text([]))
        links = self.links(Run().text([]), "--model-hosts", 2, "--model", other, "--model-hosts", 1)
        self.assertEqual([(link["ranks"], link["hosts"]) for link in links], [(4, 1), (16, 2)])
        self.assert_rejected(gradsync("predict", self.trace(), "--model-hosts", 2), "requires --model")

    def test_other_collectives_are_passed_over(self):
        for collective in ("all_gather", "reduce_scatter", "reduce", "broadcast", "sendrecv"):
            other = Run(collective=collective).text()
            self.assert_reads_as(other + Run().text() + other, Run())
            self.rejects(other, "another collective")
        named = "# Collective test starting: sendrecv_perf\n" + Run(2, 1, "sendrecv", slowdown=2).text()
        self.assert_reads_as(named + Run(2, 1).text(), Run(2, 1))

    def test_repeats_give_one_run_and_runs_that_differ_are_not_merged(self):
        self.assert_reads_as(Run().text() + Run(first_host=2, slowdown=1.01).text(), Run())
        self.assert_reads_as("".join(Run(sizes=(size,)).text() for size in SIZES), Run())
        self.assert_reads_as("\n".join(Run(32, 4, first_host=5).devices() + Run().lines()), Run())
        variants = Run(dtype="int8", slowdown=3).rows() + Run().rows() + Run(op="max", slowdown=2).rows()
        self.assert_reads_as("\n".join(Run().devices() + Run().header() + variants), Run())
        self.rejects(Run().text() + Run(slowdown=1.5).text(), "--model-run", "2: 16 ranks on 2 hosts")
        for second in (Run(slowdown=1.5), Run(32, 4), Run(16, 4)):
            self.assert_reads_as(Run().text() + second.text(), second, "--model-run", 2)
        self.rejects("\n".join(Run().lines() + Run(32, 4).rows()), "run 2 of 2", "32 ranks")
        self.rejects(Run(sizes=SIZES[:8]).text() + Run(sizes=SIZES[8:]).text(), "--model-run")
        unlisted = "\n".join(Run().lines() + Run().header() + Run(slowdown=20).rows())
        self.rejects(unlisted, "--model-hosts", flags=("--model-run", 2))
        self.rejects(Run().text(), "from 1 to 1", flags=("--model-run", 2))
        self.assertEqual([link["hosts"] for link in self.links(Run().text() + Run(8, 1).text())], [1, 2])

    def test_hosts_that_ran_alone_are_not_one_job(self):
        def side_by_side(ranks):
            jobs = [Run(ranks, 1, first_host=host).lines() for host in (0, 1)]
            return "\n".join(line for lines in zip(*jobs, strict=True) for line in lines)

        self.assert_reads_as(side_by_side(8), Run(8, 1))
        self.rejects(side_by_side(1), "one rank", "MPI=1")

    def test_a_split_run_is_that_of_one_group(self):
        listed = [line.replace("Group  0", f"Group  {rank % 8}") for rank, line in enumerate(Run(32, 4).devices())]
        self.assert_reads_as(Run(4, 4).text(listed), Run(4, 4))

    def test_a_run_that_was_cut_short_keeps_its_whole_rows(self):
        text = Run().text()
        last = Run().rows()[-1]
        for kept in range(0, len(last), 3):
            (link,) = self.links(text[: text.index(last) + kept])
            largest = link["times"][-1]
            self.assertEqual(link["ranks"], 16)
            self.assertIn(largest["size_bytes"], SIZES[-2:])
            self.assertAlmostEqual(largest["time_us"] / Run().time_us(largest["size_bytes"]), 1, delta=0.021)
        self.links(text[: text.index(Run().rows()[-8])])
        self.assertIn("stops at 1.0 MiB", self.warnings)
        self.rejects(text[: text.index(Run().rows()[9])], "8 to 2048 bytes")

    def test_a_damaged_row_is_named(self):
        self.rejects(Run().text().replace("   268435456  ", "    68435456  "), "line 47", "damaged")
