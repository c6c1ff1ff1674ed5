"""Allreduce on 2 ranks of one host at each size, beside every peer that this machine has."""

import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from chart import size_text, speed_chart
from harness import PEERS, Command, Harness, mpirun, output_of, run

SHARED, ORDINARY, IN_BENCH = "gradsync, `allocate`", "gradsync, ordinary", "Open MPI in `bench`"


def find_peers(h: Harness, folder: str) -> Iterator[tuple[str, Command]]:
    intel = h.programs.parent / "intel-mpi"
    on_intel: Command = ["env", f"I_MPI_ROOT={intel}", f"LD_LIBRARY_PATH={intel}/lib", "I_MPI_FABRICS=shm"]
    hydra: Command = ["-launcher", "fork", "-iface", "lo", "-n", 2]
    mpis: list[tuple[str, Command, Command]] = [
        ("Open MPI", ["mpicc.openmpi"], mpirun(2)),
        ("MPICH", ["mpicc.mpich"], ["env", "UCX_NET_DEVICES=lo", "mpirun.mpich", *hydra]),
        ("Intel MPI", [*on_intel, intel / "bin/mpigcc"], [*on_intel, intel / "bin/mpiexec.hydra", *hydra]),
    ]
    for name, compiler, launcher in mpis:
        if shutil.which(str(compiler[-1])) is None:
            h.show(name, "is not installed, so it is not measured")
            continue
        output_of([*compiler, "-O2", PEERS / "allreduce_peer.c", "-o", program := Path(folder, name)])
        yield name, [*launcher, program]
    probe = [h.python, "-c", "import importlib.util as u; exit(u.find_spec('deepspeed') is None)"]
    if subprocess.run(probe, check=False).returncode == 0:
        yield "DeepSpeed", mpirun(2, h.python, PEERS / "deepspeed_peer.py")
    else:
        h.show("DeepSpeed", "is not installed, so it is not measured")


def measure(h: Harness) -> dict[str, dict[int, float]]:
    """Returns each contender's median time in microseconds at each size. They take turns."""
    runs: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    sweep = h.command("bench", "--backend", "mpi", "-b", 4, "-e", "64M", "-f", 4, "--runs", 3)
    with tempfile.TemporaryDirectory() as folder:
        peers = dict(find_peers(h, folder))
        for _ in range(h.pairs):
            for name, flags in ((SHARED, []), (ORDINARY, ["--own-memory"])):
                for row in run(mpirun(2, "--bind-to", "none", *sweep, *flags))["rows"]:
                    runs[name][row["size_bytes"]].append(row["time_us"])
                    runs[IN_BENCH][row["size_bytes"]].append(row["peer"]["time_us"])
            for name, command in peers.items():
                for size_bytes, time_us in run(command).items():
                    runs[name][int(size_bytes)].append(time_us)
    order = [SHARED, ORDINARY, IN_BENCH, *peers]
    return {name: {size_bytes: median(times) for size_bytes, times in runs[name].items()} for name in order}


def allreduce(h: Harness) -> None:
    """allreduce at each size, against the best of Open MPI, MPICH, Intel MPI and DeepSpeed's shared-memory one"""
    times = measure(h)
    peers = [name for name in times if name not in (SHARED, ORDINARY)]
    rows = [
        [size_text(size), *(f"{one[size]:.3g}" if one[size] < 100 else f"{one[size]:,.0f}" for one in times.values())]
        for size in times[SHARED]
    ]
    h.table(["time in us", *times], rows)
    for size_bytes, shared_us in times[SHARED].items():
        size, ordinary_us = size_text(size_bytes), times[ORDINARY][size_bytes]
        if size_bytes < 16 << 10:
            ratio = max(shared_us, ordinary_us) / times[IN_BENCH][size_bytes]
            h.show(size, f"{ratio:.2f}x the time of {IN_BENCH}, on either memory", "at most 1.2x", ratio <= 1.2)
            continue
        best_us, best = min((times[name][size_bytes], name) for name in peers)
        least = 2 if size_bytes >= 256 << 10 else 1
        figure = f"{best_us / shared_us:.2f}x as fast as {best} on `allocate` memory"
        h.show(size, figure, f"at least {least}x", best_us >= least * shared_us)
        figure = f"{best_us / ordinary_us:.2f}x as fast as {best} on ordinary memory"
        h.show(size, figure, "faster" if least == 2 else "", least == 1 or ordinary_us < best_us)
    h.files["allreduce.svg"] = speed_chart({name.replace("`", ""): times[name] for name in times})
