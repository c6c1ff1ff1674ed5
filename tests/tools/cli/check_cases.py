#!/usr/bin/env python3
"""Run conformance cases through `gradsync replay` and compare every element with a serial reference.

A case is a trace whose header has an `expect` object:
  ranks        how many ranks to start
  args         further replay options
  rank1        header keys that rank 1 alone sees differently
  error        words that the failure must contain; without it the run must succeed
  error_step   the step that must then leave no result (default 0)

The comparison is exact, so on NCCL add `-- --deterministic`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from reference import compare_dump, reference

TIME_LIMIT_S = 120


def command_line(args: argparse.Namespace, traces: list[Path], options: list[str]) -> list[str]:
    """`traces` has one entry for each rank."""
    if not args.mpirun:
        return [args.program, "replay", str(traces[0]), "--ranks", str(len(traces)), *options]
    ranks = [[":", "-n", "1", args.program, "replay", str(trace), *options] for trace in traces]
    return ["mpirun", "--oversubscribe", "--bind-to", "none", *[word for rank in ranks for word in rank][1:]]


def check_failure(expect: dict, run: subprocess.CompletedProcess[str], dump: Path) -> str | None:
    if run.returncode not in (1, 2):
        return f"exit status {run.returncode}, should be a reported failure"
    if list(dump.glob(f"step-{expect.get('error_step', 0)}.*")):
        return "the failing step handed out a result"
    missing = [word for word in expect["error"] if word not in run.stderr]
    return f"the message lacks {missing}: {run.stderr.strip()[:400]!r}" if missing else None


def check(args: argparse.Namespace, header: dict, lines: list[dict], folder: Path) -> str | None:
    """What is wrong, or None."""
    expect = header["expect"]
    traces = [folder / f"rank{rank}.jsonl" for rank in range(expect["ranks"])]
    for rank, trace in enumerate(traces):
        own = header | expect.get("rank1", {}) if rank == 1 else header
        trace.write_text("".join(json.dumps(line) + "\n" for line in [own, *lines]))
    dump = folder / "dump"
    options = ["--compute", "none", "--timeout", "20", "--dump", str(dump), *expect.get("args", []), *args.options]
    command = ["timeout", str(TIME_LIMIT_S), *command_line(args, traces, options)]
    run = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", check=False
    )
    if run.returncode == 124:
        return f"no end in {TIME_LIMIT_S} s"
    if "Sanitizer" in run.stderr or "runtime error:" in run.stderr:
        return run.stderr
    if "error" in expect:
        return check_failure(expect, run, dump)
    if run.returncode:
        return f"exit status {run.returncode}: {run.stderr.strip()[:400]!r}"
    files = reference(header, lines, expect["ranks"])
    if extra := [path.name for path in dump.glob("step-*") if path.name not in files]:
        return f"{extra[0]} should not exist"
    faults = (compare_dump(dump / name, header["parameters"], result) for name, result in files.items())
    return next((fault for fault in faults if fault), None)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mpirun", action="store_true", help="start the ranks with mpirun instead of --ranks")
    parser.add_argument("program")
    parser.add_argument("folder", type=Path, help="of cases")
    parser.add_argument("options", nargs="*", help="for replay, after --")
    args = parser.parse_args()
    passed = failed = skipped = 0
    for case in sorted(args.folder.glob("*.jsonl")):
        header, *lines = (json.loads(line) for line in case.read_text(encoding="utf-8").splitlines())
        if "rank1" in header["expect"] and not args.mpirun:
            skipped += 1  # only a launcher can give ranks different traces
            continue
        with tempfile.TemporaryDirectory() as folder:
            fault = check(args, header, lines, Path(folder))
        print(f"{case.stem}: {fault or 'ok'}", flush=True)
        failed += fault is not None
        passed += fault is None
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
