#!/usr/bin/env python3
"""Run small jobs in which one rank suffers one seeded fault, and judge how the others come out of it.

A run fails if a survivor hangs, crashes, is handed a wrong result, is left with weights that no whole step gave, ends
badly, blames an innocent rank, or does not blame the victim where that can be known.
It prints a table in Markdown.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

STEPS = 4
PHASES = ["start-up", "construction", "in a bucket", "between steps", "full queue", "shutdown"]
RANK_FAULTS = ["killed", "stopped", "slow", "asleep", "throwing", "leaving"]
NCCL_FAULTS = ["NCCL refusal", "NCCL error", "NCCL silence"]

Scenario = dict[str, Any]


class Outcome(NamedTuple):
    scenario: Scenario
    # "finished", "named" or "unnamed", or else what went wrong.
    verdict: str
    seconds: float = 0


def draw_scenarios(args: argparse.Namespace) -> list[Scenario]:
    """Every kind comes once before any comes twice."""
    kinds = [
        kind
        for kind in itertools.product(args.backends, args.faults, args.phases)
        if kind[0] == "nccl" or kind[1] not in NCCL_FAULTS
    ]
    draw = random.Random(args.seed)
    draw.shuffle(kinds)
    scenarios = []
    for backend, fault, phase in itertools.islice(itertools.cycle(kinds), args.runs):
        ranks = draw.randint(2, args.most_ranks)
        scenarios.append(
            {
                "backend": backend,
                "fault": fault,
                "phase": phase,
                "ranks": ranks,
                "victim": draw.randrange(ranks),
                "step": draw.randrange(STEPS - 1),
                "hook": draw.randrange(2),
                "delay_us": draw.choice([0, draw.randrange(1, 1500)]),
                "timeout_ms": round(args.timeout * 1000),
                "seed": draw.randrange(1 << 30),
            }
        )
    return scenarios


def start(program: str, scenario: Scenario, folder: str) -> list[subprocess.Popen[bytes]]:
    command = [program, json.dumps(scenario | {"folder": folder})]
    env = os.environ | {"TMPDIR": folder, "GRADSYNC_SIM_SEED": str(scenario["seed"])}
    if scenario["backend"] == "nccl":
        commands = [[*command, str(rank)] for rank in range(scenario["ranks"])]
    else:
        # With recovery, mpirun lets the survivors live.
        options = [
            "--enable-recovery",
            "--oversubscribe",
            "--bind-to",
            "none",
            "--allow-run-as-root",
            "--mca",
            "plm",
            "isolated",
        ]
        options += [
            "--mca",
            "btl",
            "self,vader",
            "--mca",
            "btl_vader_backing_directory",
            folder,
            "--mca",
            "mpi_yield_when_idle",
            "1",
        ]
        commands = [["mpirun", *options, "-n", str(scenario["ranks"]), *command]]
    with open(f"{folder}/log", "wb") as log:
        return [
            subprocess.Popen(words, env=env | own_host(index), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            for index, words in enumerate(commands)
        ]


def own_host(rank: int) -> dict[str, str]:
    """Real NCCL ranks may share a GPU only if they pose as different hosts."""
    return {"NCCL_HOSTID": f"{os.environ['NCCL_HOSTID']}-{rank}"} if "NCCL_HOSTID" in os.environ else {}


def end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in (process for process in processes if process.poll() is None):
        with contextlib.suppress(OSError):
            for listing in Path(f"/proc/{process.pid}/task").glob("*/children"):
                for child in listing.read_text().split():
                    os.kill(int(child), signal.SIGKILL)
        process.kill()
        process.wait()


def judge(scenario: Scenario, reports: list[dict[str, Any]]) -> str:
    victim, fault = scenario["victim"], scenario["fault"]
    for report in reports:
        if report["wrong_steps"]:
            return "a wrong result was handed out"
        if not report["whole_weights"]:
            return "the weights are not those of a whole step"
        if not report["ended_well"]:
            return f"ended badly after {report['error']}"
        if report["error"] and fault == "slow":
            return f"slowness was taken for failure: {report['error']}"
        if not report["error"] and report["steps"] != STEPS:
            return "ended early with no error"
    errors = [report for report in reports if report["error"]]
    if not errors:
        return "finished"
    for report in errors:
        if report["culprits"] == [victim] and f"rank {victim}" in report["error"]:
            continue
        # Every rank answers and has launched its kernel, so nothing tells them apart.
        if fault == "NCCL silence" and not report["culprits"]:
            return "unnamed"
        return f"blamed {report['culprits']}: {report['error']}"
    return "named"


def run(program: str, scenario: Scenario) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="gradsync-fault-") as folder:
        survivors = [rank for rank in range(scenario["ranks"]) if rank != scenario["victim"]]
        paths = [Path(folder, f"report-{rank}") for rank in survivors]
        processes = start(program, scenario, folder)
        deadline = time.monotonic() + 30 + 4 * scenario["timeout_ms"] / 1000
        try:
            while not all(path.exists() and path.read_text().endswith("\n") for path in paths):
                if time.monotonic() > deadline:
                    return Outcome(scenario, f"hung or crashed:\n{Path(folder, 'log').read_text(errors='replace')}")
                time.sleep(0.05)
            time.sleep(0.1)
            # Under mpirun, only the launcher's end could be seen, and it waits for the victim.
            for rank in survivors if scenario["backend"] == "nccl" else []:
                processes[rank].wait(max(deadline - time.monotonic(), 5))
        except subprocess.TimeoutExpired:
            return Outcome(scenario, "a survivor's process did not end")
        finally:
            end(processes)
        log = Path(folder, "log").read_text(errors="replace")
        crashed = scenario["backend"] == "nccl" and any(processes[rank].returncode != 0 for rank in survivors)
        if crashed or "Process received signal" in log or "Sanitizer" in log:
            return Outcome(scenario, f"crashed:\n{log}")
        reports = [json.loads(path.read_text()) for path in paths]
        return Outcome(scenario, judge(scenario, reports), max(report["seconds"] for report in reports))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="build/tests/faults/job-sim, or job for real GPUs")
    parser.add_argument("--runs", type=int, default=630)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=2, help="of the ranks' group, in seconds")
    parser.add_argument("--parallel", type=int, default=6)
    parser.add_argument("--most-ranks", type=int, default=4)
    for name, choices in (
        ("backends", ["mpi", "mpi-hosts", "nccl"]),
        ("faults", RANK_FAULTS + NCCL_FAULTS),
        ("phases", PHASES),
    ):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    args = parser.parse_args()

    good = ("finished", "named", "unnamed")
    outcomes = []
    with ThreadPoolExecutor(args.parallel) as pool:
        for outcome in pool.map(lambda scenario: run(args.program, scenario), draw_scenarios(args)):
            outcomes.append(outcome)
            if outcome.verdict not in good:
                print(f"FAILED {json.dumps(outcome.scenario)}\n  {outcome.verdict}", flush=True)

    print("| fault | runs | survivors finished | victim named | error, no name | failed | longest survivor, s |")
    print("| --- " * 7 + "|")
    for fault in args.faults:
        if own := [outcome for outcome in outcomes if outcome.scenario["fault"] == fault]:
            counts = [sum(outcome.verdict == verdict for outcome in own) for verdict in good]
            cells = [fault, len(own), *counts, len(own) - sum(counts), f"{max(outcome.seconds for outcome in own):.1f}"]
            print("|", " | ".join(map(str, cells)), "|")
    passed = sum(outcome.verdict in good for outcome in outcomes)
    print(f"{passed} passed, {len(outcomes) - passed} failed, 0 skipped")
    return 0 if passed == len(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
