#!/usr/bin/env python3
"""Checks that are too large for CI: a huge gradient, a long run, and large traces. They need 16 GiB of memory."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path.append(str(ROOT / "tools" / "peers"))
from probes import peak  # noqa: E402

COMMANDS = {"mpi": ROOT / "build/tools/gradsync", "nccl": ROOT / "build/tests/sim/gradsync-sim"}


def write_trace(path: Path, shapes: list[list[int]], steps: int, dtype: str = "f32", **header: bool) -> Path:
    parameters = [
        {"name": f"layer{index}.weight", "shape": shape, "dtype": dtype} for index, shape in enumerate(shapes)
    ]
    ready = [[index, index] for index in reversed(range(len(shapes)))]
    lines: list[dict] = [{"format": "gradsync-trace", "version": 1, "parameters": parameters, **header}]
    lines += [{"step": step, "ready": ready} for step in range(steps)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def replay(backend: str, trace: Path, *options: str) -> tuple[float, float]:
    """Seconds, and the most private memory of a rank in MiB. Raises unless every element is right."""

    def private_mib(ranks: list[Path]) -> float:
        text = "".join((rank / "status").read_text() for rank in ranks)
        return max(map(int, re.findall(r"RssAnon:\s+(\d+)", text)), default=0) / 1024

    start = time.monotonic()
    command = [str(COMMANDS[backend]), "replay", str(trace), "--backend", backend, "--compute", "none", *options]
    mib = peak(command, private_mib)
    return time.monotonic() - start, mib


def main() -> int:
    subprocess.run(["ninja", "-C", ROOT / "build", "tools/gradsync", "tests/sim/gradsync-sim"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.jsonl"
        write_trace(path, [[2**31 + 1001]], 1, "bf16")
        for backend, *options in ["mpi"], ["mpi", "--storage", "inplace"], ["nccl", "--deterministic"]:
            seconds, _ = replay(backend, path, "--timeout", "600", *options)
            print(f"2^31 + 1001 elements, {' '.join([backend, *options])}: right, in {seconds:.0f} s", flush=True)

        write_trace(path, [[100]] * 8, 1, find_unused_parameters=True, step_agreement=True)
        short, long = (replay("mpi", path, "--steps", steps, "--json")[1] for steps in ("5000", "100000"))
        # The command itself keeps two times for each step, in vectors that double.
        fine = long - short < 4
        print(f"{short:.1f} MiB for 5,000 steps, {long:.1f} MiB for 100,000", flush=True)

        for parameters, steps in (400, 100), (4000, 100), (400, 1000), (4000, 1000), (40_000, 100):
            seconds, mib = replay("mpi", write_trace(path, [[16]] * parameters, steps))
            print(f"{parameters} parameters, {steps} steps: {seconds:.1f} s, {mib:.0f} MiB", flush=True)
    return 0 if fine else 1


if __name__ == "__main__":
    sys.exit(main())
