"""Run clang-tidy on every C++ file of a finished build that has changed since it last passed.

A full run takes about 15 minutes on 2 cores. So tidy-passed.txt has a digest for each file that passed, which covers
the file, the project's headers that it includes, and the configuration. Run with --record to bring that up to date.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = ROOT / ".ci" / "tidy-passed.txt"


def digest(build: Path, entry: dict[str, str]) -> str:
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps", entry["output"]], text=True)
    paths = {(build / line.strip()).resolve() for line in listing.splitlines()[1:] if line.strip()}
    own = {path for path in paths if path.is_relative_to(ROOT) and not path.is_relative_to(build)}
    source = (build / entry["file"]).resolve()
    own |= {source, ROOT / ".clang-tidy", *source.parent.glob(".clang-tidy")}
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(own))).hexdigest()[:16]


def passes(build: Path, file: str) -> bool:
    command = ["clang-tidy-19", "-p", str(build), "--quiet", "--extra-arg=-Wno-unknown-warning-option", file]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=lambda path: Path(path).resolve())
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    digests = {
        str((args.build / entry["file"]).resolve().relative_to(ROOT)): digest(args.build, entry)
        for entry in json.loads((args.build / "compile_commands.json").read_text())
    }
    known = set(PASSED.read_text().splitlines())
    changed = [file for file in digests if f"{digests[file]} {file}" not in known]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = pool.map(lambda file: passes(args.build, file), changed)
        failed = [file for file, fine in zip(changed, verdicts, strict=True) if not fine]
    if args.record:
        PASSED.write_text("".join(f"{digests[file]} {file}\n" for file in sorted(digests) if file not in failed))
    print(f"clang-tidy: {len(changed)} of {len(digests)} files changed, {len(failed)} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
