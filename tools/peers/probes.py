"""Watch the ranks of a running replay through /proc."""

import contextlib
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path


def descendants(pid: int) -> list[int]:
    children = [int(word) for file in Path(f"/proc/{pid}/task").glob("*/children") for word in file.read_text().split()]
    return children + [pid for child in children for pid in descendants(child)]


def peak(command: list[str], measure: Callable[[list[Path]], float]) -> float:
    """The maximum of `measure` over the ranks' folders in /proc, sampled every 20 ms while `command` runs."""
    most = 0.0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                folders = [Path(f"/proc/{pid}") for pid in descendants(process.pid)]
                if ranks := [folder for folder in folders if (folder / "comm").read_text().startswith("gradsync")]:
                    most = max(most, measure(ranks))
            time.sleep(0.02)
    if process.returncode != 0 or most == 0:
        raise RuntimeError(f"could not measure {' '.join(command)}")
    return most


def busiest_worker_seconds(command: list[str]) -> float:
    def measure(ranks: list[Path]) -> float:
        threads = [thread for rank in ranks for thread in (rank / "task").iterdir()]
        workers = [thread for thread in threads if (thread / "comm").read_text() == "gradsync-worker\n"]
        return max((int((worker / "schedstat").read_text().split()[0]) / 1e9 for worker in workers), default=0)

    return peak(command, measure)


def peak_bytes_per_rank(command: list[str]) -> float:
    """Proportional set size, because ranks map each other's gradients and the resident size counts those twice."""

    def measure(ranks: list[Path]) -> float:
        text = "".join((rank / "smaps_rollup").read_text() for rank in ranks)
        return 1024 * sum(map(int, re.findall(r"^Pss: +(\d+)", text, re.MULTILINE))) / 2

    return peak(command, measure)
