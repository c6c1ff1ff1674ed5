import re
import runpy
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/*.md")]
GENERATED = runpy.run_path(str(ROOT / "tools/api_reference.py"))["pages"]()
# Other tests build and run all of these.
RUN = [
    path
    for folder in ("tools/examples", "tests/docs", "tests/tools/install/consumer", "tests/tools/install/fetching")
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
            if page not in GENERATED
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

    def test_the_reference_is_up_to_date(self):
        for page, text in GENERATED.items():
            self.assertTrue(page.read_text() == text, f"{page.name} is stale: run tools/api_reference.py")

    def test_the_reference_has_every_public_name(self):
        # The generator reads headers by their layout, so it could pass over a declaration without noticing.
        for suffix, page in (("hpp", "api-cpp.md"), ("h", "api-c.md")):
            reference = set(re.findall(r"\w+", GENERATED[ROOT / "docs" / page]))
            for header in ROOT.glob(f"*/include/gradsync/*.{suffix}"):
                code = re.sub(r"(?s)//[^\n]*|\n private:.*?\n};", "", header.read_text())
                # Functions, fields and options, on the lines that are outside any function's body.
                names = set(re.findall(r"(?m)^(?:  )?[^ \n#][^=(\n]*? ([a-z_]*[a-z])(?:\(| = |\{\})", code))
                self.assertEqual(names - reference, set(), header.name)
