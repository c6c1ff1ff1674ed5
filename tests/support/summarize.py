"""Add up the "N passed, N failed, N skipped" lines of the programs in Meson's JSON test log."""

import json
import re
import sys
from pathlib import Path


def counts(program: dict) -> tuple[int, int, int]:
    """Count a program without a summary line as one test, and one that crashed or hung as at least one failure."""
    lines = re.findall(r"^(\d+) passed, (\d+) failed, (\d+) skipped$", program["stdout"], re.MULTILINE)
    fine = program["result"] in ("OK", "SKIP")
    passed, failed, skipped = (
        map(int, lines[-1]) if lines else (program["result"] == "OK", 0, program["result"] == "SKIP")
    )
    return passed, max(failed, not fine), skipped


if __name__ == "__main__":
    programs = [counts(json.loads(line)) for line in Path(sys.argv[1]).read_text(encoding="utf-8").splitlines()]
    passed, failed, skipped = (sum(column) for column in zip(*programs, strict=True))
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
