"""Writes a run's results into the performance page, between `<!-- NAME -->` and `<!-- end -->`."""

import datetime
import os
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/performance.md"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def sections_of(text: str) -> list[str]:
    return re.findall(r"(?m)^<!-- (?!end)(\w+) -->$", text)


def filled(text: str, sections: dict[str, str]) -> str:
    def fill(found: re.Match[str]) -> str:
        return f"<!-- {found[1]} -->\n\n{sections[found[1]]}\n\n<!-- end -->"

    return re.sub(r"(?s)<!-- (?!end)(\w+) -->.*?<!-- end -->", fill, text)


def commit() -> str:
    found = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True, check=False
    )
    return found.stdout.strip() or "unknown"


def machine(measured_commit: str, minutes: float) -> str:
    model = re.search(r"(?m)^model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{model[1] if model else os.uname().machine}, {len(os.sched_getaffinity(0))} cores"
    row = [processor, measured_commit, str(datetime.date.today()), f"{minutes:.0f} minutes"]
    return markdown_table(["machine", "commit", "date", "the run took"], [row])
