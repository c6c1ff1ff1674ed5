"""Timelines, and reports as Chromium lays them out."""

import html
import json
import os
import re
import subprocess
from itertools import pairwise

from command import CommandTest, gradsync

NAMES = ("</title></svg><script>document.title='run'</script>", '<img src=x> &amp; "é"')
# A report forbids scripts, so this page loads the reports in frames and inspects them from outside.
PROBE = """<meta charset="utf-8"><pre></pre><script>
onload = () => document.querySelector('pre').textContent = JSON.stringify(Array.from(frames, ({document}) => {
  const all = selector => [...document.querySelectorAll(selector)];
  const box = node => node.getBoundingClientRect().toJSON();
  return {
    foreign: all('script, img, link, [src], [href]').length,
    heading: all('h1')[0].textContent,
    text: document.body.innerText,
    chart: box(all('#timeline svg')[0]),
    bars: all('#timeline rect').map(bar => ({kind: bar.classList[0], hover: bar.textContent, ...box(bar)})),
    dots: all('#scaling circle').map(box),
  };
}))</script>"""


class HtmlAndTimeline(CommandTest):
    def setUp(self):
        super().setUp()
        # Rank 1 is a straggler by 30 ms, and each gradient has a bucket.
        passes = [
            {"step": step, "rank": rank, "forward_us": 30_000 * rank, "ready": [[1, 10_000], [0, 20_000]]}
            for step in range(2)
            for rank in range(2)
        ]
        self.arguments = [self.trace(passes, NAMES, name=NAMES[0]), "--bucket-mb", 0.001]

    def render(self, reports):
        """Lays out all the reports in one run of Chromium, which is slow to start."""
        frames = "".join(f'<iframe src="{report.name}" width="1100" height="900"></iframe>' for report in reports)
        (self.folder / "probe.html").write_text(PROBE + frames)
        flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--disable-background-networking"]
        browser = [
            "chromium",
            *flags,
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--dump-dom",
            (self.folder / "probe.html").as_uri(),
        ]
        env = os.environ | {"HOME": str(self.folder)}
        page = subprocess.run(browser, env=env, capture_output=True, text=True, timeout=200, check=True).stdout
        return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", page)[1]))

    def test_each_report_shows_the_ranks_the_scaling_and_names_as_text(self):
        cases = [
            ("replay", ["--backend", "mpi"], "Measured on 2 ranks"),
            ("inspect", [], "Predicted for 2 ranks"),
            ("predict", ["--ranks", 64], "Predicted for 64 ranks on 8 hosts"),
        ]
        reports = [self.folder / f"{command}.html" for command, _, _ in cases]
        for (command, options, _), report in zip(cases, reports, strict=True):
            result = gradsync(command, *self.arguments, *options, "--report", report)
            self.assertEqual(result.returncode, 0, result.stderr)
        for (command, _, words), page in zip(cases, self.render(reports), strict=True):
            with self.subTest(command):
                self.assertEqual((page["foreign"], page["heading"]), (0, NAMES[0]))
                self.assertIn(words, page["text"])
                self.assertIn("Rank 1 ends backward last", page["text"])
                self.assertEqual(len(page["dots"]), 14)
                self.assertEqual([bar["kind"] for bar in page["bars"]], ["backward", "exposed", "bucket", "bucket"] * 2)
                early, waiting, first, second, late, *_ = page["bars"]
                self.assertEqual([bar["hover"].splitlines()[-1] for bar in (second, first)], list(NAMES))
                self.assertAlmostEqual(waiting["left"], early["right"], delta=1)
                self.assertGreaterEqual(waiting["right"], late["right"] - 1)
                self.assertGreater(late["top"], second["bottom"])
                for bar in page["bars"]:
                    self.assertTrue(page["chart"]["left"] < bar["left"] < bar["right"] < page["chart"]["right"])

    def test_a_timeline_has_all_ranks_on_one_clock(self):
        path = self.folder / "timeline.json"
        self.replay(*self.arguments, "--backend", "mpi", "--timeline", path)
        events = json.loads(path.read_text())["traceEvents"]
        self.assertEqual([one["args"]["name"] for one in events if one["name"] == "process_name"], ["rank 0", "rank 1"])
        tracks = {}
        for one in events:
            if one["ph"] == "X":
                tracks.setdefault((one["pid"], one["tid"]), []).append(one)
        _, early_buckets, _, late_buckets = (tracks[key] for key in sorted(tracks))
        self.assertEqual([one["args"]["parameters"] for one in early_buckets], [[NAMES[1]], [NAMES[0]]] * 2)
        for track in tracks.values():
            self.assertTrue(all(a["ts"] >= 0 and a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(track)), track)
        # No rank is done with a bucket before the other has started it.
        for a, b in zip(early_buckets, late_buckets, strict=True):
            self.assertTrue(a["ts"] <= b["ts"] + b["dur"] and b["ts"] <= a["ts"] + a["dur"], (a, b))
