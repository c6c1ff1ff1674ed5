"""Run clang-tidy on the C++ files of a build folder, or only on the files named.

The folder need only be configured, and without unity files. Most checks spend their time in the standard headers, so
the files of a target are checked together, in batches. Headers are checked as part of the sources that include them.

A batch that passes leaves an empty file in ~/.cache/gradsync/tidy, and is not checked again. The file's name is a
digest of clang-tidy's version, its configuration, the flags, and every file that the batch includes, the system's too.

The programs that use libtorch are built by CMake and not by Meson, so they are checked only with --libtorch.
"""

import argparse
import functools
import hashlib
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gradsync/tidy")
TIDY, COMPILER = "clang-tidy-19", "clang++-19"
MAX_BATCH = 50
# Each program defines its entry point, and mpi_ledger.cpp the same functions of MPI as another test.
ENTRY_POINTS, APART = ("main", "LLVMFuzzerTestOneInput"), ("mpi_ledger.cpp",)
PROGRAM_FOLDERS = (ROOT / "tools/examples", ROOT / "tools/examples/pipeline", ROOT / "tools/peers")
LIBTORCH_SOURCES = sorted(ROOT.glob("tools/examples/libtorch/*.cpp")) + sorted(ROOT.glob("tests/tools/libtorch/*.cpp"))
EXTRA_FLAGS = (
    "-Wno-unknown-warning-option",
    # libstdc++ 12's stable_sort calls what it has deprecated.
    "-Wno-deprecated-declarations",
    # The static analyser leaves a function after this many steps. Its default of 225,000 takes seven times as long.
    *("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=20000"),
)

# The flags of each file.
Sources = dict[Path, tuple[str, ...]]


@dataclass
class Batch:
    flags: tuple[str, ...]
    config: Path
    files: list[Path]
    are_programs: bool = False

    def unified_source(self) -> str:
        includes = [f'#include "{file}"  // NOLINT\n' for file in self.files]
        if not self.are_programs:
            rename = "".join(f"#undef {name}\n#define {name} entry_point_{{0}}  // NOLINT\n" for name in ENTRY_POINTS)
            return "".join(rename.format(index) + line for index, line in enumerate(includes))
        # Each program gets a namespace for its `main`. Their headers come first, so that they stay outside it.
        headers = [
            f"#include <{name}>\n" if bracket == "<" else f'#include "{file.parent / name}"\n'
            for file in self.files
            for bracket, name in re.findall(r'(?m)^#include ([<"])(.*)[>"]', file.read_text())
        ]
        programs = [f"namespace program{index} {{\n{line}}}\n" for index, line in enumerate(includes)]
        return "".join([*dict.fromkeys(headers), *programs])


def flags_of(command: str) -> tuple[str, ...]:
    """What a target's files have in common. Meson puts that after the compiler, and the rest last."""
    words = shlex.split(command)
    first = next(index for index, word in enumerate(words) if word.startswith("-"))
    return (*words[first : words.index("-MD")], *EXTRA_FLAGS)


def read_sources(build: Path) -> Sources:
    entries = json.loads((build / "compile_commands.json").read_text())
    return {
        (build / entry["file"]).resolve(): flags_of(entry["command"])
        for entry in entries
        if entry["file"].endswith(".cpp") and "/tests/released/" not in entry["file"]
    }


def pool(sources: Sources, files: list[Path]) -> Sources:
    """Gives `files` one set of flags, which has the macros and the system's headers of them all."""
    extra = [flag for file in files for flag in sources[file] if flag.startswith(("-D", "-isystem"))]
    return dict.fromkeys(files, (*sources[files[0]], *dict.fromkeys(extra)) if files else ())


def config_of(file: Path) -> Path:
    return next(own for folder in file.parents if (own := folder / ".clang-tidy").exists())


def make_batches(sources: Sources) -> list[Batch]:
    """The largest come first, so that no core is left with a long one at the end.

    The targets of GoogleTest are pooled, and so are the programs of one file, because there are many of both.
    """
    tests = [file for file, flags in sources.items() if "-DGTEST_HAS_PTHREAD=1" in flags and file.name not in APART]
    programs = pool(sources, [file for file in sources if file.parent in PROGRAM_FOLDERS])
    targets: dict[tuple[tuple[str, ...], Path, bool], list[Path]] = {}
    for file, flags in (sources | pool(sources, tests) | programs).items():
        targets.setdefault((flags, config_of(file), file in programs), []).append(file)
    batches = []
    for (flags, config, are_programs), files in targets.items():
        size = math.ceil(len(files) / math.ceil(len(files) / MAX_BATCH))
        batches += [Batch(flags, config, files[at : at + size], are_programs) for at in range(0, len(files), size)]
    return sorted(batches, key=lambda batch: -len(batch.files))


def libtorch_batch(torch: Path, files: list[Path]) -> Batch:
    """They make one batch, because nearly all the time goes into libtorch's headers."""
    own = [f"-I{folder}" for folder in ("comm/include", ROOT / "comm/include", ROOT / "reducer/include")]
    system = [f"-isystem{torch / folder}" for folder in ("include", "include/torch/csrc/api/include")]
    return Batch(("-std=c++20", *own, *system, *EXTRA_FLAGS), ROOT / ".clang-tidy", files, are_programs=True)


@functools.cache
def digest_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def cache_entry(build: Path, batch: Batch, main_file: Path) -> Path:
    def output(*command: str | Path) -> str:
        return subprocess.run(command, cwd=build, stdout=subprocess.PIPE, text=True, check=True).stdout

    rule = output(COMPILER, "-M", "-w", *batch.flags, main_file).replace("\\\n", " ")
    included = [(build / name).resolve() for name in shlex.split(rule)[1:]]
    # A configuration may inherit from those above it. The program's own digest tells builds of one version apart.
    configs = [own for folder in batch.config.parents if (own := folder / ".clang-tidy").exists()]
    tools = [Path(__file__), Path(shutil.which(TIDY) or TIDY)]
    files = [file for file in (*tools, *configs, *included) if file != main_file or file in batch.files]
    key = [output(TIDY, "--version"), batch.flags, [(str(file), digest_of(file)) for file in files]]
    return CACHE / hashlib.sha256(json.dumps(key).encode()).hexdigest()


def check(build: Path, batch: Batch) -> str:
    """Returns "passed", "cached" or "failed", and prints the findings."""
    with tempfile.TemporaryDirectory(dir=build) as folder:
        # Only under this name does the static analyser look into the included sources.
        unified = Path(folder, "UnifiedSource.cpp")
        unified.write_text(batch.unified_source())
        main_file = unified if len(batch.files) > 1 else batch.files[0]
        try:
            entry = cache_entry(build, batch, main_file)
        except subprocess.CalledProcessError:
            return "failed"  # The preprocessor has said why.
        if entry.exists():
            return "cached"
        command = [TIDY, "--quiet", f"--config-file={batch.config}", str(main_file), "--", *batch.flags]
        result = subprocess.run(command, cwd=build, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
        return "failed"
    CACHE.mkdir(parents=True, exist_ok=True)
    entry.touch()
    return "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build", type=lambda path: Path(path).resolve())
    parser.add_argument("files", nargs="*", type=lambda path: Path(path).resolve())
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--libtorch", type=lambda path: Path(path).resolve(), help="the folder of PyTorch's package")
    args = parser.parse_intermixed_args()
    sources = read_sources(args.build)
    with_libtorch = [file for file in LIBTORCH_SOURCES if args.libtorch and (not args.files or file in args.files)]
    if unknown := [str(file) for file in args.files if file not in (*sources, *with_libtorch)]:
        parser.error(f"the build does not compile {', '.join(unknown)}; for a header, name a source that includes it")
    batches = make_batches({file: flags for file, flags in sources.items() if not args.files or file in args.files})
    if with_libtorch:
        batches.insert(0, libtorch_batch(args.libtorch, with_libtorch))

    files = dict.fromkeys(("passed", "cached", "failed"), 0)
    with ThreadPoolExecutor(args.jobs) as pool:
        for batch, verdict in zip(batches, pool.map(functools.partial(check, args.build), batches), strict=True):
            files[verdict] += len(batch.files)
    print(
        "clang-tidy: {passed} files passed, {cached} had passed before, {failed} are in batches that failed".format(
            **files
        )
    )
    return 1 if files["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
