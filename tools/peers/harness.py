"""Running the programs that are compared, and saying how they stand against the targets."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

from page import markdown_table

PEERS = Path(__file__).resolve().parent
TRACES = PEERS.parent / "traces"
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}

Report = dict[str, Any]
Command = Sequence[str | int | Path]


class Unavailable(Exception):
    """This machine lacks what a measurement needs."""


def output_of(command: Command) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, env=LOCAL_MPI | dict(os.environ), capture_output=True, text=True, check=False)
    if result.returncode == 77 or (result.returncode == 2 and ("GPU" in result.stderr or "NCCL" in result.stderr)):
        raise Unavailable(result.stderr.strip().removeprefix("gradsync: "))
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def run(command: Command) -> Report:
    return json.loads(output_of(command).splitlines()[-1])


def mpirun(ranks: int, *command: str | int | Path) -> Command:
    """Runs with MPI's default settings, so that MPI is at its best as the baseline."""
    return ["mpirun", "--oversubscribe", "-n", ranks, *command]


def is_f32(trace: Path) -> bool:
    with trace.open(encoding="utf-8") as file:
        return all(parameter["dtype"] == "f32" for parameter in json.loads(file.readline())["parameters"])


@dataclass
class Harness:
    programs: Path
    traces: list[Path]
    pairs: int
    python: str
    # Whether the longest parts must make do with fewer traces and kills.
    is_brief: bool = False
    missed: int = 0
    # What the present part has shown, and the files that belong beside the performance page.
    tables: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)

    def command(self, *arguments: str | int | Path) -> Command:
        return [self.programs / "gradsync", *arguments, "--json"]

    def replay(self, trace: Path, *options: str) -> list[str]:
        program = str(self.programs / "gradsync")
        return [program, "replay", str(trace), "--ranks", "2", "--backend", "mpi", "--json", *options]

    def bare_step(self, trace: Path, *options: str) -> Report:
        return run(self.replay(trace, "--compute", "none", "--steps", "9", *options))

    def bench(self, *arguments: str | int | Path) -> Command:
        return self.command("bench", *arguments, "--runs", self.pairs)

    def ratio(self, ours: Callable[[], float], theirs: Callable[[], float]) -> tuple[float, str]:
        """The median ratio over alternating pairs, and the two median times in ms as text."""
        pairs = [(ours(), theirs()) for _ in range(self.pairs)]
        times = f"{median(a for a, _ in pairs):.4g} ms against {median(b for _, b in pairs):.4g}"
        return median(a / b for a, b in pairs), times

    def show(self, what: str, figure: str, target: str = "", met: bool = True) -> None:
        self.missed += not met
        print(f"{what:<20} {figure:<76} {target and ('met' if met else 'MISSED') + f' ({target})'}", flush=True)
        self.rows.append([what, " ".join(figure.split()), target if met else f"{target}: **missed**"])

    def table(self, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
        self.tables.append(markdown_table(header, rows))
        print(self.tables[-1], flush=True)

    def take_markdown(self) -> str:
        """Returns what has been shown since the last call."""
        tables, rows, self.tables, self.rows = self.tables, self.rows, [], []
        return "\n\n".join([*tables, markdown_table(["", "measured", "target"], rows)])

    def few_traces(self, names: Sequence[str] = ("densenet121", "gpt2", "resnet50")) -> list[Path]:
        return [trace for trace in self.traces if not self.is_brief or trace.stem in names]


def times_of(row: Report) -> str:
    """Takes one row of the JSON report of `gradsync bench`."""
    return f"{row['time_us']:.1f} us against {row['peer']['time_us']:.1f}"
