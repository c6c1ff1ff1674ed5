#!/usr/bin/env python3
"""Run small jobs in which one rank suffers one seeded fault, and check what the surviving ranks do.

A run fails if a survivor hangs, crashes, is handed a wrong result, is left with weights that no complete step gave, is
unusable after its error, blames a healthy rank, or does not blame the victim where that can be known. On busy cores or
over a slow store an error may name no rank. The results are printed as a Markdown table, which says how often.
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
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

STEPS = 4
PHASES = ["start-up", "construction", "in a bucket", "between steps", "full queue", "shutdown"]
RANK_FAULTS = ["killed", "stopped", "slow", "asleep", "throwing", "leaving", "exiting", "job suspended"]
# All ranks must finish normally after these faults.
HARMLESS = ["slow", "job suspended"]
NCCL_FAULTS = ["NCCL rejection", "NCCL error", "NCCL silence"]
# "-hosts" treats the ranks as two hosts. "nccl" has a store as its side channel. The last three start with `init`.
BACKENDS = ["mpi", "mpi-hosts", "nccl", "nccl-init", "ucx", "ucx-hosts"]

Scenario = dict[str, Any]


class Outcome(NamedTuple):
    scenario: Scenario
    # This is "finished", "named" or "unnamed" if the run passed, and otherwise describes what went wrong.
    verdict: str
    seconds: float = 0


def draw_scenarios(args: argparse.Namespace) -> list[Scenario]:
    """Draw the scenarios, using every combination of backend, fault and phase once before repeating any."""
    kinds = [
        kind
        for kind in itertools.product(args.backends, args.faults, args.phases)
        if kind[0].startswith("nccl") or kind[1] not in NCCL_FAULTS
    ]
    draw = random.Random(args.seed)
    draw.shuffle(kinds)
    scenarios = []
    for index, (backend, fault, phase) in enumerate(itertools.islice(itertools.cycle(kinds), args.runs)):
        slow_store = backend == "nccl" and draw.random() < args.slow_store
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
                "store_delay_ms": draw.choice([5, 15, 40]) if slow_store else 0,
                "busy": index >= args.runs * (1 - args.busy),
                "seed": draw.randrange(1 << 30),
            }
        )
    return scenarios


def under_mpi(scenario: Scenario) -> bool:
    return bool(scenario["backend"].startswith("mpi"))


def start(program: str, scenario: Scenario, folder: str) -> list[subprocess.Popen[bytes]]:
    command = [program, json.dumps(scenario | {"folder": folder})]
    env = os.environ | {"TMPDIR": folder, "GRADSYNC_SIM_SEED": str(scenario["seed"])}
    if not under_mpi(scenario):
        # Each job has a loopback address of its own, so that jobs which run at once do not share a port.
        address = ".".join(map(str, [127, *(random.SystemRandom().randrange(2, 255) for _ in range(3))]))
        env |= {"WORLD_SIZE": str(scenario["ranks"]), "MASTER_ADDR": address, "MASTER_PORT": "24999"}
        commands = [["env", f"RANK={rank}", *command, str(rank)] for rank in range(scenario["ranks"])]
    else:
        # --enable-recovery stops mpirun from killing the survivors when a rank dies.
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
    """Give the rank its own NCCL_HOSTID, because NCCL lets ranks share a GPU only if their host ids differ."""
    return {"NCCL_HOSTID": f"{os.environ['NCCL_HOSTID']}-{rank}"} if "NCCL_HOSTID" in os.environ else {}


def children_of(process: subprocess.Popen[bytes]) -> list[int]:
    with contextlib.suppress(OSError):
        listings = Path(f"/proc/{process.pid}/task").glob("*/children")
        return [int(child) for listing in listings for child in listing.read_text().split()]
    return []


def signal_all(processes: list[subprocess.Popen[bytes]], number: int) -> None:
    for process in (process for process in processes if process.poll() is None):
        for pid in [*children_of(process), process.pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


def end(processes: list[subprocess.Popen[bytes]]) -> None:
    signal_all(processes, signal.SIGKILL)
    for process in processes:
        process.wait()


def suspend(processes: list[subprocess.Popen[bytes]], seconds: float) -> None:
    """Stop all ranks and resume them later, as a cluster's scheduler does when it suspends a job."""
    signal_all(processes, signal.SIGSTOP)
    time.sleep(seconds)
    signal_all(processes, signal.SIGCONT)


@contextlib.contextmanager
def busy_cores() -> Iterator[None]:
    """Run three spinning processes for each core. They exit by themselves if this process is killed."""
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100000))"
    spinners = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(3 * len(os.sched_getaffinity(0)))]
    try:
        yield
    finally:
        end(spinners)


def judge(scenario: Scenario, reports: list[dict[str, Any]]) -> str:
    victim, fault = scenario["victim"], scenario["fault"]
    for report in reports:
        if report["wrong_steps"]:
            return "a wrong result was handed out"
        if not report["whole_weights"]:
            return "the weights are not those of a whole step"
        if not report["ended_well"]:
            return f"ended badly after {report['error']}"
        if report["error"] and fault in HARMLESS:
            return f"slowness was taken for failure: {report['error']}"
        if not report["error"] and report["steps"] != STEPS:
            return "ended early with no error"
    errors = [report for report in reports if report["error"]]
    if not errors:
        return "finished"
    # When NCCL goes silent, every rank answers and has launched its kernel, so the victim cannot be identified.
    may_be_unknown = fault == "NCCL silence" or scenario["busy"] or scenario["store_delay_ms"]
    for report in errors:
        named = report["culprits"] == [victim] and f"rank {victim}" in report["error"]
        unknown = not report["culprits"] and "not known" in report["error"]
        if not (named or (unknown and may_be_unknown)):
            return f"blamed {report['culprits']}: {report['error']}"
        has_departed = fault in ("leaving", "exiting") and scenario["phase"] not in ("start-up", "in a bucket")
        is_seen_to_die = fault == "killed" and scenario["backend"] in BACKENDS[3:] and "start-up" not in report["error"]
        if (has_departed or is_seen_to_die) and "timed out" in report["error"] and not may_be_unknown:
            return f"waited for the timeout: {report['error']}"
    return "named" if all(report["culprits"] for report in errors) else "unnamed"


def run(program: str, scenario: Scenario) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="gradsync-fault-") as folder:
        survivors = [rank for rank in range(scenario["ranks"]) if rank != scenario["victim"]]
        paths = [Path(folder, f"report-{rank}") for rank in survivors]
        processes = start(program, scenario, folder)
        deadline = time.monotonic() + 45 + 6 * scenario["timeout_ms"] / 1000
        try:
            while not all(path.exists() and path.read_text().endswith("\n") for path in paths):
                if time.monotonic() > deadline:
                    return Outcome(scenario, f"hung or crashed:\n{Path(folder, 'log').read_text(errors='replace')}")
                if (request := Path(folder, "suspend")).exists():
                    request.unlink()
                    suspend(processes, 1.5 * scenario["timeout_ms"] / 1000)
                time.sleep(0.05)
            time.sleep(0.1)
            # MPI's ranks are not our own children. mpirun waits for the victim, so its exit cannot be awaited.
            for rank in [] if under_mpi(scenario) else survivors:
                processes[rank].wait(max(deadline - time.monotonic(), 5))
        except subprocess.TimeoutExpired:
            return Outcome(scenario, "a survivor's process did not end")
        finally:
            end(processes)
        log = Path(folder, "log").read_text(errors="replace")
        crashed = not under_mpi(scenario) and any(processes[rank].returncode != 0 for rank in survivors)
        if crashed or "Process received signal" in log or "Sanitizer" in log:
            return Outcome(scenario, f"crashed:\n{log}")
        reports = [json.loads(path.read_text()) for path in paths]
        return Outcome(scenario, judge(scenario, reports), max(report["seconds"] for report in reports))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="build/tests/faults/job-sim, or job for real GPUs")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=2, help="of the ranks' group, in seconds")
    parser.add_argument("--parallel", type=int, default=6)
    parser.add_argument("--busy", type=float, default=0, help="the share of runs on busy cores")
    parser.add_argument("--slow-store", type=float, default=0, help="the share of NCCL's runs over a slow store")
    parser.add_argument("--most-ranks", type=int, default=4)
    for name, choices in (
        ("backends", BACKENDS),
        ("faults", RANK_FAULTS + NCCL_FAULTS),
        ("phases", PHASES),
    ):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    args = parser.parse_args()

    good = ("finished", "named", "unnamed")
    outcomes = []
    scenarios = draw_scenarios(args)
    for busy in sorted({scenario["busy"] for scenario in scenarios}):
        with busy_cores() if busy else contextlib.nullcontext(), ThreadPoolExecutor(args.parallel) as pool:
            own_scenarios = [scenario for scenario in scenarios if scenario["busy"] == busy]
            for outcome in pool.map(lambda scenario: run(args.program, scenario), own_scenarios):
                outcomes.append(outcome)
                if outcome.verdict not in good:
                    print(f"FAILED {json.dumps(outcome.scenario)}\n  {outcome.verdict}", flush=True)

    rows = {fault: [outcome for outcome in outcomes if outcome.scenario["fault"] == fault] for fault in args.faults}
    rows["all on busy cores"] = [outcome for outcome in outcomes if outcome.scenario["busy"]]
    rows["all over a slow store"] = [outcome for outcome in outcomes if outcome.scenario["store_delay_ms"]]
    print("| fault | runs | survivors finished | victim named | error, no name | failed | longest survivor, s |")
    print("| --- " * 7 + "|")
    for name, own in rows.items():
        if own:
            counts = [sum(outcome.verdict == verdict for outcome in own) for verdict in good]
            cells = [name, len(own), *counts, len(own) - sum(counts), f"{max(outcome.seconds for outcome in own):.1f}"]
            print("|", " | ".join(map(str, cells)), "|")
    passed = sum(outcome.verdict in good for outcome in outcomes)
    print(f"{passed} passed, {len(outcomes) - passed} failed, 0 skipped")
    return 0 if passed == len(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
