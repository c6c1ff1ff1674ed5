"""How well import, predict and tune do. Steps are of 2 ranks on one host over MPI."""

import json
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from harness import Command, Harness, Report, run

SHARES = (0.25, 0.5, 1.0)


def fit(h: Harness, folder: str) -> Path:
    """A cost model from `bench` alone."""
    path = Path(folder, "bench.json")
    path.write_text(json.dumps(run(h.bench("--backend", "mpi", "-b", "1K", "-e", "256M", "-f", 8, "-n", 2, "-w", 1))))
    return path


def time_scales(h: Harness, trace: Path) -> list[tuple[float, str]]:
    """Each share, with the time scale at which communication alone takes that share of backward."""
    whole = h.bare_step(trace)["step_ms"] / run(h.command("inspect", trace))["backward_ms"]
    return [(share, str(whole / share)) for share in SHARES]


def timed(command: Command) -> tuple[float, float]:
    """The command's run time in seconds, and its peak memory in MB."""
    began = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"{' '.join(map(str, command))} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1e3


def predict(h: Harness) -> None:
    """the predicted step against the measured one, where communication is 25%, 50% and 100% of backward"""
    errors: list[tuple[float, float]] = []
    with tempfile.TemporaryDirectory() as folder:
        for trace in h.few_traces():
            model = fit(h, folder)
            for share, scale in time_scales(h, trace):
                said = run(h.command("predict", trace, "--model", model, "--ranks", 2, "--time-scale", scale))["rows"][
                    0
                ]
                runs = [run(h.replay(trace, "--time-scale", scale, "--steps", "7")) for _ in range(3)]
                step, exposed = (median(one[key] for one in runs) for key in ("step_ms", "exposed_ms"))
                errors.append((abs(said["step_ms"] / step - 1), abs(said["exposed_ms"] / exposed - 1)))
                figure = (
                    f"step {said['step_ms']:.2f} ms for {step:.2f}, exposed {said['exposed_ms']:.2f} for {exposed:.2f}"
                )
                print(f"{trace.stem:<20} {share:4.0%}: {figure}", flush=True)
    for what, own, target in zip(("step", "exposed time"), zip(*errors, strict=True), (0.05, 0.1), strict=True):
        figure = f"a median error of {median(own):.1%}, and at worst {max(own):.1%}, in {len(own)} predictions"
        h.show(what, figure, f"a median within {target:.0%}", median(own) <= target)


def tune(h: Harness) -> None:
    """the tuned plan against the default, at the same three scales; and how long tuning takes"""
    least_exposed = 1.0
    with tempfile.TemporaryDirectory() as folder:
        plan, model = Path(folder, "plan.json"), Path(folder, "model.json")
        for trace in h.few_traces():
            seconds, _ = timed(h.command("tune", trace, "-o", plan, "--save-model", model))
            h.show(trace.stem, f"{seconds:5.1f} s to measure and tune", "at most 20", seconds <= 20)
            for share, scale in time_scales(h, trace):
                run(h.command("tune", trace, "--model", model, "--ranks", 2, "--time-scale", scale, "-o", plan))
                play = partial(h.replay, trace, "--time-scale", scale, "--steps", "7")
                pairs = [(run(play("--plan", str(plan))), run(play())) for _ in range(h.pairs)]
                step, exposed = (median(a[key] / b[key] for a, b in pairs) for key in ("step_ms", "exposed_ms"))
                least_exposed = min(least_exposed, exposed)
                figure = f"{share:4.0%}: {step:4.2f}x the default's step, {exposed:4.2f}x its exposed time"
                h.show(trace.stem, figure, "at most 1.05x", step <= 1.05)
        h.show("the best", f"{least_exposed:4.2f}x the default's exposed time", "at most half", least_exposed <= 0.5)

        parameters = [{"name": f"p{i}", "shape": [1 + i * 7919 % 200_000], "dtype": "f32"} for i in range(10_000)]
        header = {"format": "gradsync-trace", "version": 1, "parameters": parameters}
        large = Path(folder, "large.jsonl")
        large.write_text(
            f"{json.dumps(header)}\n{json.dumps({'step': 0, 'ready': [[i, 50 * i] for i in range(10_000)]})}\n"
        )
        seconds, _ = timed(h.command("tune", large, "--model", model, "-o", plan))
        h.show("10,000 parameters", f"{seconds:5.2f} s for the whole command", "under 1", seconds < 1)


def write_profile(path: Path, size_bytes: float) -> None:
    """Writes a profile in which the importer must keep every event, which is its worst case."""

    def event(name: str, category: str, at: int, duration: int, **args: object) -> str:
        fields: Report = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": at, "dur": duration}
        return json.dumps(fields | {"args": args}) + ",\n"

    hook = "torch::autograd::AccumulateGrad"
    with path.open("w") as file:
        file.write('{"traceEvents": [\n')
        count = 0
        while file.tell() < size_bytes:
            file.write(event(f"ProfilerStep#{count // 500}", "user_annotation", 100 * count, 50_000))
            for _ in range(500):
                at, count = 100 * count, count + 1
                file.write(event(f"autograd::engine::evaluate_function: {hook}", "cpu_op", at, 50))
                file.write(
                    event(hook, "cpu_op", at + 1, 9, **{"Input Dims": [[64, count % 50]], "Input type": ["float"]})
                )
                file.write(event("cudaLaunchKernel", "cuda_runtime", at + 2, 1, correlation=count))
                file.write(event("add_kernel", "kernel", at + 60, 5, correlation=count))
        file.write("{}]}\n")


def profiles(h: Harness) -> None:
    """importing profiles of up to 1 GB"""
    with tempfile.TemporaryDirectory() as folder:
        profile = Path(folder, "profile.json")
        for gigabytes in (0.25,) if h.is_brief else (0.25, 0.5, 1):
            write_profile(profile, gigabytes * 1e9)
            seconds, peak = timed(h.command("import", profile, "-o", Path(folder, "trace.jsonl")))
            h.show(f"{gigabytes} GB", f"{seconds:5.1f} s in {peak:.0f} MB", "under 300 MB", peak < 300)
