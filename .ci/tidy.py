"""Run clang-tidy on every C++ file of a build folder that has changed since it last passed.

The folder need only be configured, and without unity files. A full run takes about 25 minutes on 2 cores. So
tidy-passed.txt has a digest for each file that passed, which covers the file, the project's headers that it includes,
and the configuration. Run with --record to bring that up to date.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = ROOT / ".ci" / "tidy-passed.txt"
INCLUDE_FOLDERS = [ROOT, ROOT / "comm/include", ROOT / "reducer/include"]


def gather(path: Path, found: set[Path]) -> None:
    """Adds a file, and the project's files that it includes."""
    if path in found or not path.is_file():
        return
    found.add(path)
    for name in re.findall(r'(?m)^#include [<"](.*?)[>"]', path.read_text()):
        for folder in [path.parent, *INCLUDE_FOLDERS]:
            gather(folder / name, found)


def digest(source: Path) -> str:
    own = {file for folder in source.parents if folder.is_relative_to(ROOT) for file in folder.glob(".clang-tidy")}
    gather(source, own)
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(own))).hexdigest()[:16]


def passes(build: Path, file: str) -> bool:
    # The second is for libstdc++ 12, whose stable_sort calls what it has deprecated.
    quiet = ["--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-Wno-deprecated-declarations"]
    command = ["clang-tidy-19", "-p", str(build), "--quiet", *quiet, file]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=lambda path: Path(path).resolve())
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    entries = json.loads((args.build / "compile_commands.json").read_text())
    sources = [(args.build / entry["file"]).resolve() for entry in entries if entry["file"].endswith(".cpp")]
    digests = {str(source.relative_to(ROOT)): digest(source) for source in sources}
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
