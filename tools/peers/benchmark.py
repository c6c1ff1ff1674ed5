"""Measure gradsync beside its peers on this machine: 2 ranks, MPI, views. Exits 1 if a target is missed.

Each ratio is the median over alternating pairs of runs. The parts:
  ddp      against PyTorch DDP's best mode (the Python that runs it needs torch)
  mpi      against hand-chunked MPI, and against reading and writing the gradients once
  overlap  ResNet-50's exposed time while backward computes, against its step with no computing
  idle     the share of a core that a worker thread takes while it waits
  memory   what a rank holds beyond GPT-2's gradients
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import probes

PEERS = Path(__file__).resolve().parent
TRACES = PEERS.parent / "traces"
BUILD = PEERS.parents[1] / "build" / "tools"
PARTS = ["ddp", "mpi", "overlap", "idle", "memory"]
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}

Report = dict[str, float]


def run(command: list[str]) -> Report:
    result = subprocess.run(command, env=LOCAL_MPI | dict(os.environ), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def replay(trace: Path, *options: str) -> list[str]:
    return [str(BUILD / "gradsync"), "replay", str(trace), "--ranks", "2", "--backend", "mpi", "--json", *options]


def bare_step(trace: Path) -> Report:
    return run(replay(trace, "--compute", "none", "--steps", "9"))


class Comparison:
    def __init__(self, pairs: int) -> None:
        self.pairs = pairs
        self.missed = 0

    def alternate(self, ours: Callable[[], Report], theirs: Callable[[], Report]) -> list[tuple[Report, Report]]:
        return [(ours(), theirs()) for _ in range(self.pairs)]

    def show(self, what: str, figure: str, target: str, met: bool | None) -> None:
        self.missed += met is False
        verdict = "no target" if met is None else f"{'met' if met else 'MISSED'} ({target})"
        print(f"{what:<20} {figure:<64} {verdict}", flush=True)

    def ddp(self, trace: Path, python: str) -> None:
        pairs = self.alternate(lambda: bare_step(trace), lambda: run([python, str(PEERS / "ddp_peer.py"), str(trace)]))
        ratio, times = ratio_of(pairs, "step_ms", "sync_ms")
        self.show(trace.stem, f"{1 / ratio:5.2f}x faster than DDP          {times}", "at least 5x", 1 / ratio >= 5)

    def mpi(self, trace: Path) -> None:
        header = json.loads(trace.read_text().partition("\n")[0])
        if any(parameter["dtype"] != "f32" for parameter in header["parameters"]):
            return
        peer = [
            "mpirun",
            "-n",
            "2",
            "--oversubscribe",
            str(BUILD / "mpi_peer"),
            str(bare_step(trace)["gradient_bytes"]),
        ]
        pairs = self.alternate(lambda: bare_step(trace), lambda: run(peer))
        # Half of this model is unused in a step and must be zeroed, which the peer does not do.
        judged = trace.stem != "switch-moe"
        ratio, times = ratio_of(pairs, "step_ms", "mpi_chunked_ms")
        self.show(
            trace.stem,
            f"{1 / ratio:5.2f}x faster than chunked MPI  {times}",
            "at least 1.8x",
            1 / ratio >= 1.8 if judged else None,
        )
        ratio, times = ratio_of(pairs, "step_ms", "limit_ms")
        self.show(
            trace.stem,
            f"{ratio:5.2f}x the memory limit         {times}",
            "at most 1.5x",
            ratio <= 1.5 if judged else None,
        )

    def overlap(self) -> None:
        trace = TRACES / "resnet50.jsonl"
        pairs = self.alternate(lambda: run(replay(trace, "--steps", "9")), lambda: bare_step(trace))
        ratio, times = ratio_of(pairs, "exposed_ms", "step_ms")
        self.show(trace.stem, f"{ratio:6.1%} of the step is exposed    {times}", "at most 15%", ratio <= 0.15)

    def idle(self) -> None:
        # Rank 0's worker waits for rank 1, whose own has nothing to do.
        lines: list[dict] = [
            {"format": "gradsync-trace", "version": 1, "parameters": [{"name": "w", "shape": [1], "dtype": "f32"}]}
        ]
        lines += [{"step": 0, "rank": rank, "ready": [[0, rank * 3e6]], "backward_us": 3e6} for rank in (0, 1)]
        with tempfile.NamedTemporaryFile("w") as trace:
            print(*map(json.dumps, lines), sep="\n", file=trace, flush=True)
            share = probes.busiest_worker_seconds(replay(Path(trace.name))) / 3
        self.show("a late rank", f"{share:6.2%} of a core for the busiest worker thread", "under 2%", share < 0.02)

    def memory(self) -> None:
        trace = TRACES / "gpt2.jsonl"
        gradients = bare_step(trace)["gradient_bytes"]
        for storage in ("views", "inplace"):
            peak = probes.peak_bytes_per_rank(replay(trace, "--compute", "none", "--storage", storage))
            extra = (peak - gradients) / 2**20
            self.show(
                trace.stem, f"{extra:5.1f} MiB a process beyond the gradients, {storage}", "at most 64", extra <= 64
            )


def ratio_of(pairs: list[tuple[Report, Report]], ours: str, theirs: str) -> tuple[float, str]:
    """The median ratio, and the two median times as text."""
    times = f"{median(a[ours] for a, _ in pairs):6.2f} ms against {median(b[theirs] for _, b in pairs):7.2f}"
    return median(a[ours] / b[theirs] for a, b in pairs), times


def main() -> int:
    parser = argparse.ArgumentParser(
        "tools/benchmark", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--traces", nargs="+", type=Path, default=sorted(TRACES.glob("*.jsonl")), metavar="FILE")
    parser.add_argument("--pairs", type=int, default=5, choices=range(1, 100), metavar="N", help="default 5")
    parser.add_argument("--python", default=sys.executable, help="a Python that has torch")
    args = parser.parse_args()
    if (
        "ddp" in args.parts
        and subprocess.run([args.python, "-c", "import torch"], capture_output=True, check=False).returncode
    ):
        parser.error(f"{args.python} has no torch: install it, name another with --python, or choose --parts")

    comparison = Comparison(args.pairs)
    for part in args.parts:
        if part in ("ddp", "mpi"):
            for trace in args.traces:
                comparison.ddp(trace, args.python) if part == "ddp" else comparison.mpi(trace)
        else:
            getattr(comparison, part)()
    return 1 if comparison.missed else 0


if __name__ == "__main__":
    sys.exit(main())
