import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
# Other tests build and run all of these.
RUN = [
    path
    for folder in ("tools/examples", "tests/docs", "tests/tools/install/consumer")
    for path in (ROOT / folder).rglob("*.*")
    if path.suffix != ".pyc"
]


def words(text):
    return " ".join(text.split())


def anchors(page):
    return {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", page.read_text())}


class Docs(unittest.TestCase):
    def test_every_code_sample_is_from_a_file_that_is_run(self):
        sources = [words(path.read_text()) for path in RUN]
        samples = [
            (page.name, code)
            for page in PAGES
            for language, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL)
            if language not in ("sh", "text", "json")
        ]
        self.assertGreater(len(samples), 10)
        self.assertEqual([sample for sample in samples if not any(words(sample[1]) in text for text in sources)], [])

    def test_links_lead_somewhere(self):
        for page in PAGES:
            prose = re.sub(r"(?s)```.*?```", "", page.read_text())
            for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
                target = page.parent / file if file else page
                self.assertTrue(target.exists(), f"{page.name}: {file}")
                if anchor:
                    self.assertIn(anchor, anchors(target), page.name)

    def test_the_reference_has_every_method_and_option(self):
        reference = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
        headers = "".join(path.read_text() for path in ROOT.glob("*/include/gradsync/*.hpp"))
        for name in ("ProcessGroup", "Work", "Reducer", "Step", "ReducerOptions", "NcclOptions", "Diagnostics"):
            body = re.search(rf"(?s)(?:class GRADSYNC_API|struct) {name} (?:final )?{{(.*?)\n( private:|}};)", headers)
            members = set(re.findall(r"(?m)^  [^ /][^=/\n]*? ([a-z_]+)(?:\(| = |\{\})", body[1]))
            self.assertTrue(members)
            self.assertEqual(members - reference - {"operator", "diagnostics"}, set(), name)
