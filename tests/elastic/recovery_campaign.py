#!/usr/bin/env python3
"""Run small elastic jobs that suffer seeded faults, and check their results bit for bit.

A job fails if it hangs or stops, if a process crashes, applies a step twice or is set back, if one ends with another
error than its eviction, or if the final weights differ from those of a serial replay of the logged world sizes. With
`replace` those are all the full size, which makes it the replay of an undisturbed run. It prints a Markdown table.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scheduler import APART, Scheduler, events_in

# Only "gradsync run" has that launcher and its store. The others have `Scheduler` and a directory.
PLACES = ["gradsync run", "one host", "namespaces", "nccl"]
FAULTS = ["killed", "stopped", "throwing", "cut off", "NCCL error"]
PHASES = ["between steps", "in a bucket", "optimiser"]
SEQUELS = ["recovery", "saving", "loading"]
STEPS_BETWEEN_INCIDENTS = 24

Record = dict[str, Any]


def draw_incident(draw: random.Random, args: argparse.Namespace, place: str, ranks: int, index: int) -> Record:
    only_in = {"cut off": "namespaces", "NCCL error": "nccl"}
    fault = draw.choice([fault for fault in args.faults if only_in.get(fault, place) == place])
    phase = "start-up" if index == 0 else draw.choice(PHASES)
    # Before a job has started, `gradsync run` takes an error for a permanent one, and a stopped rank for a slow one.
    if index == 0 and (place == "gradsync run" or fault == "NCCL error"):
        fault = "killed"
    # At least one rank must keep the state, and a job stops at the third exception or second NCCL error in a step.
    most = {"NCCL error": 1, "throwing": 2}.get(fault, ranks - 1)
    sequel = draw.choice(SEQUELS) if most > 1 and draw.random() < 0.4 else ""
    count = draw.randint(1, most - bool(sequel)) if draw.random() < 0.3 else 1
    return {
        "fault": fault,
        "phase": phase,
        "step": index * STEPS_BETWEEN_INCIDENTS,
        "victims": draw.sample(range(ranks), count),
        "delay_us": draw.choice([0, draw.randrange(1, 1500)]),
        "sequel": sequel,
    }


def draw_scenario(args: argparse.Namespace, number: int) -> Record:
    draw = random.Random(f"{args.seed} {number}")
    place, ranks = args.places[number % len(args.places)], draw.randint(3, args.most_ranks)
    return {
        "number": number,
        "place": place,
        "ranks": ranks,
        "on_gpu": place == "nccl",
        "shrinks": (number + number // len(args.places)) % 2 == 1 if len(args.places) % 2 == 0 else number % 2 == 1,
        "steps": args.incidents * STEPS_BETWEEN_INCIDENTS,
        "timeout_ms": round(args.timeout * 1000),
        "incidents": [draw_incident(draw, args, place, ranks, index) for index in range(args.incidents)],
    }


def play(program: str, launcher: str, scenario: Record) -> bool:
    """Return whether the job has ended well and in time."""
    folder, timeout_s = Path(scenario["folder"]), scenario["timeout_ms"] / 1000
    command, limit_s = [program, json.dumps(scenario)], 60 + 12 * timeout_s * len(scenario["incidents"])
    if scenario["place"] != "gradsync run":
        in_namespaces = scenario["place"] == "namespaces"
        return Scheduler(command, scenario["ranks"], folder, in_namespaces, 3.5 * timeout_s).run(limit_s)
    flags = ["-n", str(scenario["ranks"]), "--restarts", "1000", "--spares", str(scenario["number"] // 8 % 2)]
    with open(folder / "log", "wb") as log:
        command = ["timeout", str(limit_s), launcher, "run", *flags, *command]
        return subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False).returncode == 0


def check_processes(events: list[Record]) -> str | None:
    next_step: dict[str, int] = defaultdict(int)
    for event in events:
        if event["what"] == "error" and not any(why in event["message"] for why in ("has evicted", "on purpose")):
            return f"a process has ended with: {event['message']}"
        if event["what"] in ("begin", "done"):
            if event["step"] < next_step[event["process"]]:
                return f"a process has gone back to step {event['step']}"
            next_step[event["process"]] = event["step"] + (event["what"] == "done")
    return None


def check_result(program: str, scenario: Record, events: list[Record]) -> str | None:
    done = sorted((event for event in events if event["what"] == "done"), key=lambda event: event["epoch"])
    hashes = {(event["epoch"], event["step"], event["hash"]) for event in done}
    if len(hashes) != len({(epoch, step) for epoch, step, _ in hashes}):
        return "the ranks of a group have come to different weights"
    size_of = {event["step"]: event["size"] for event in done}
    sizes = [size_of.get(step) if scenario["shrinks"] else scenario["ranks"] for step in range(scenario["steps"])]
    if None in sizes:
        return f"step {sizes.index(None)} is missing"
    expected = int(subprocess.check_output([program, json.dumps(sizes)]))
    reported = [event["hash"] for event in events if event.get("reports")]
    return None if reported == [expected] else f"the reported hashes are {reported}, and the replay's is {expected}"


def seconds_to_resume(events: list[Record], fault: Record) -> float | None:
    """Return the time from the fault to the end of the first step in a new group."""
    epoch = max((event.get("epoch", 0) for event in events if event["seconds"] < fault["seconds"]), default=0)
    later = (event["seconds"] for event in events if event["what"] == "done" and event["epoch"] > epoch)
    return next((seconds - fault["seconds"] for seconds in later), None)


def run(args: argparse.Namespace, scenario: Record) -> tuple[str | None, list[Record]]:
    """Return what has gone wrong, if anything, and the job's events."""
    with tempfile.TemporaryDirectory(prefix="gradsync-elastic-") as folder:
        given = json.dumps(scenario | {"folder": folder})
        command = [sys.executable, __file__, args.program, args.launcher, "--play", given]
        env = os.environ | {"TMPDIR": folder, "GRADSYNC_SIM_SEED": str(scenario["number"])}
        prefix = APART if scenario["place"] == "namespaces" else []
        # Linux sends SIGHUP to a process group that has a stopped member when that group loses its parent.
        has_ended = subprocess.run([*prefix, *command], env=env, start_new_session=True, check=False).returncode == 0
        events = events_in(Path(folder, "events").read_text())
        wrong = check_processes(events) or (None if has_ended else "the job has hung or failed")
        if wrong := wrong or check_result(args.program, scenario, events):
            last = [json.dumps(event) for event in events if event["what"] in ("fault", "error")][-6:]
            wrong = "\n".join([wrong, *last, Path(folder, "log").read_text(errors="replace")[-3000:]])
        return wrong, events


def print_table(rows: dict[tuple[str, str], list[tuple[bool, float | None]]]) -> None:
    print("| fault | recovery | faults | in jobs that failed | median time to the end of the next step, s |")
    print("| --- " * 5 + "|")
    for (fault, recovery), found in sorted(rows.items()):
        times = [seconds for _, seconds in found if seconds is not None] or [float("nan")]
        failed = sum(has_failed for has_failed, _ in found)
        print(f"| {fault} | {recovery} | {len(found)} | {failed} | {statistics.median(times):.3f} |")


def check_resources(events: list[Record]) -> str | None:
    """Compare what the process that has seen the most groups has held in its first and last ones."""
    held = defaultdict(list)
    for event in (event for event in events if event["what"] == "resources"):
        held[event["process"]].append(event)
    longest = max(held.values(), key=len)
    grown = []
    for name, slack in {"resident_kib": 2048, "descriptors": 8, "threads": 4}.items():
        first, last = (statistics.median(event[name] for event in part) for part in (longest[10:30], longest[-20:]))
        print(f"{name}: {first} in groups 10 to 30, and {last} in the last 20 of {len(longest)}")
        grown += [name] if last > first + slack else []
    return f"these have grown: {grown}" if grown else None


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="build/tests/elastic/elastic-job-sim, or elastic-job for real GPUs")
    parser.add_argument("launcher", help="build/tools/gradsync")
    parser.add_argument("--count", type=int, default=1000, help="the least number of faults")
    parser.add_argument("--incidents", type=int, default=6, help="in each job; one may have several faults")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the number of the first job")
    parser.add_argument("--timeout", type=float, default=2, help="of the ranks' groups, in seconds")
    parser.add_argument("--parallel", type=int, default=4)
    parser.add_argument("--most-ranks", type=int, default=6)
    parser.add_argument("--places", nargs="+", choices=PLACES, default=PLACES)
    parser.add_argument("--faults", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--resources", type=int, metavar="KILLS", help="only see what one survivor holds over time")
    parser.add_argument("--play", type=json.loads, help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> int:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    args = parse_arguments()
    if args.play:
        return 0 if play(args.program, args.launcher, args.play) else 1
    if args.resources:
        args.incidents, args.faults, args.most_ranks = args.resources + 1, ["killed"], 3
        scenario = draw_scenario(args, args.first)
        scenario["incidents"] = [one | {"victims": [2], "sequel": ""} for one in scenario["incidents"]]
        wrong, events = run(args, scenario)
        sys.exit(wrong or check_resources(events))
    probe = ["sh", "-c", "ip link add switch type bridge && ip link add near type veth peer name far"]
    skips = "namespaces" in args.places and subprocess.run([*APART, *probe], check=False).returncode != 0
    args.places = [place for place in args.places if place != "namespaces" or not skips]

    rows: dict[tuple[str, str], list[tuple[bool, float | None]]] = defaultdict(list)
    passed = failed = 0
    numbers = itertools.count(args.first)
    with ThreadPoolExecutor(args.parallel) as pool:
        while (missing := args.count - sum(map(len, rows.values()))) > 0 and failed < 10:
            scenarios = [draw_scenario(args, next(numbers)) for _ in range(missing // (2 * args.incidents) + 1)]
            for scenario, (wrong, events) in zip(
                scenarios, pool.map(lambda one: run(args, one), scenarios), strict=True
            ):
                passed, failed = passed + (not wrong), failed + bool(wrong)
                if wrong:
                    print(f"FAILED {json.dumps(scenario)}\n  {wrong}", flush=True)
                for fault in (event for event in events if event["what"] == "fault"):
                    row = rows[fault["fault"], "shrink" if scenario["shrinks"] else "replace"]
                    row.append((bool(wrong), seconds_to_resume(events, fault)))
    print_table(rows)
    print(f"{passed} passed, {failed} failed, {int(skips)} skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
