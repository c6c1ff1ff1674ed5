"""Run clang-tidy on every C++ file of a build folder that has changed since it last passed.

The folder need only be configured, and without unity files. A full run takes about half an hour on 2 cores. So
tidy-passed.txt has a digest for each file that passed, which covers the file, the project's headers that it includes,
and the configuration. Run with --record to bring that up to date.

Most checks spend their time in the standard headers, so the changed files of a target are checked several at a time.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PASSED = ROOT / ".ci" / "tidy-passed.txt"
INCLUDE_FOLDERS = [ROOT, ROOT / "comm/include", ROOT / "reducer/include"]
BATCH = 8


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


def flags_of(command: str) -> tuple[str, ...]:
    """What a target's files have in common. Meson puts the rest last."""
    words = shlex.split(command)
    # The second is for libstdc++ 12, whose stable_sort calls what it has deprecated.
    return (*words[1 : words.index("-MD")], "-Wno-unknown-warning-option", "-Wno-deprecated-declarations")


def passes(build: Path, flags: tuple[str, ...], files: list[str]) -> bool:
    with tempfile.TemporaryDirectory(dir=build) as folder:
        # Only under this name does the static analyser look into the included sources.
        unified = Path(folder, "UnifiedSource.cpp")
        unified.write_text("".join(f'#include "{ROOT / file}"  // NOLINT\n' for file in files))
        main_file = unified if len(files) > 1 else ROOT / files[0]
        config = next(own for parent in (ROOT / files[0]).parents if (own := parent / ".clang-tidy").exists())
        command = ["clang-tidy-19", "--quiet", f"--config-file={config}", str(main_file), "--", *flags]
        result = subprocess.run(command, cwd=build, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=lambda path: Path(path).resolve())
    parser.add_argument("--record", action="store_true")
    args = parser.parse_args()
    entries = json.loads((args.build / "compile_commands.json").read_text())
    flags = {
        str((args.build / entry["file"]).resolve().relative_to(ROOT)): flags_of(entry["command"])
        for entry in entries
        if entry["file"].endswith(".cpp")
    }
    digests = {file: digest(ROOT / file) for file in flags}
    known = set(PASSED.read_text().splitlines())
    changed = [file for file in digests if f"{digests[file]} {file}" not in known]
    targets = [[file for file in changed if flags[file] == own] for own in dict.fromkeys(flags.values())]
    batches = [files[first : first + BATCH] for files in targets for first in range(0, len(files), BATCH)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        verdicts = pool.map(lambda files: passes(args.build, flags[files[0]], files), batches)
        failed = [file for files, fine in zip(batches, verdicts, strict=True) if not fine for file in files]
    if args.record:
        PASSED.write_text("".join(f"{digests[file]} {file}\n" for file in sorted(digests) if file not in failed))
    print(f"clang-tidy: {len(changed)} of {len(digests)} files changed, {len(failed)} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
