"""The measurements of elastic jobs: three ranks on this host, of which one is killed every 15 seconds."""

import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from harness import PEERS, Command, Harness, Unavailable

PERIOD_S = 15
# torchft listens on every interface, so each job gets a network of its own.
OWN_NETWORK = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c"]
OWN_NETWORK += ['PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && hostname localhost && exec "$@"', "sh"]
LOOPBACK = dict.fromkeys(("GRADSYNC_SOCKET_IFNAME", "UCX_NET_DEVICES", "GLOO_SOCKET_IFNAME"), "lo")


@contextlib.contextmanager
def started(command: Command, output: int = subprocess.DEVNULL) -> Iterator[subprocess.Popen[str]]:
    if subprocess.run([*OWN_NETWORK, "true"], check=False).returncode != 0:
        raise Unavailable("network namespaces cannot be made here")
    words, env = list(map(str, [*OWN_NETWORK, *command])), os.environ | LOOPBACK
    with subprocess.Popen(words, env=env, stdout=output, stderr=output, text=True, start_new_session=True) as job:
        try:
            yield job
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


def kills_of(h: Harness) -> int:
    return 2 if h.is_brief else 6


def launch(h: Harness, spares: int = 0) -> Command:
    return [h.programs / "gradsync", "run", "-n", 3, "--restarts", 100, "--spares", spares]


def children_of(pid: int) -> list[int]:
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def train_example(h: Harness, epochs: int, *flags: str, kills: bool = False) -> tuple[list[float], list[float]]:
    """Return the seconds that each epoch after the first takes, and those from each kill to a new group."""
    command = [*launch(h), h.programs / "examples/fashion_mnist", "--epochs", epochs + 1, "--deterministic", *flags]
    killed_at: list[float] = []
    has_ended = threading.Event()

    def kill_in_turn(launcher: int) -> None:
        for count in itertools.count():
            if has_ended.wait(PERIOD_S / 2 if count == 0 else PERIOD_S):
                return
            victim = min(children_of(children_of(launcher)[0]))
            killed_at.append(time.monotonic())
            os.kill(victim, signal.SIGKILL)

    with started(["sh", "-c", 'exec "$@" 2>&1', "sh", *command], subprocess.PIPE) as job:
        if kills:
            threading.Thread(target=kill_in_turn, args=[job.pid]).start()
        lines = [(time.monotonic(), line) for line in job.stdout or ()]
        has_ended.set()
        if job.wait() != 0:
            raise SystemExit("".join(line for _, line in lines))
    ends = [at for at, line in lines if line.startswith("epoch")]
    resumed_at = [at for at, line in lines if " was lost " in line]
    epochs_s = [after - before for before, after in itertools.pairwise(ends)]
    return epochs_s, [after - before for before, after in zip(killed_at, resumed_at, strict=False)]


def recovery(h: Harness) -> None:
    """the Fashion-MNIST example as an elastic job: a healthy step, and a kill every 15 s"""

    def step_ms(*flags: str) -> float:
        return median(train_example(h, 6, *flags)[0]) / 501 * 1e3

    ratio, times = h.ratio(partial(step_ms, "--elastic"), step_ms)
    h.show("healthy", f"{ratio:5.3f}x the step without recovery: {times}", "at most 1.02x", ratio <= 1.02)
    epochs = round(kills_of(h) * PERIOD_S / (step_ms("--elastic") * 0.501))
    for name, flag in (("replace", "--elastic"), ("shrink", "--shrink")):
        epochs_s, pauses = train_example(h, epochs, flag, kills=True)
        # Most epochs have no kill, so their median is the undisturbed speed of the same minute.
        kept = median(epochs_s) * epochs / sum(epochs_s)
        h.show(name, f"{kept:.1%} of its speed, with {len(pauses)} kills", "at least 90%", kept >= 0.9)
        pause = f"resumes {median(pauses) * 1e3:.0f} ms after a kill, and at worst after {max(pauses) * 1e3:.0f}"
        h.show(name, pause, *(("within 250 ms", max(pauses) <= 0.25) if name == "shrink" else ("", True)))


class Applied(NamedTuple):
    """A line of elastic_peer.py's log."""

    at: float
    pid: float
    step: float
    size: float


def batches_per_s(log: list[Applied], begin: float, end: float) -> float:
    return sum({line.step: line.size for line in log if begin <= line.at < end}.values()) / (end - begin)


def train_in_pytorch(h: Harness, mode: str, spares: int, kills: int) -> tuple[float, float, list[float]]:
    """Return the batches a second just before each kill and over all, and the seconds from each kill to a new step."""
    with tempfile.NamedTemporaryFile() as file:
        peer: Command = [h.python, PEERS / "elastic_peer.py"]
        around = [*peer, "--with-lighthouse"] if mode == "torchft" else []

        def read() -> list[Applied]:
            return [Applied(*map(float, line.split())) for line in Path(file.name).read_text().split("\n")[:-1]]

        with started([*around, *launch(h, spares), *peer, mode, file.name]) as job:
            while not any(line.size == 3 for line in read()):
                if job.poll() is not None:
                    raise SystemExit(f"elastic_peer.py {mode} has failed")
                time.sleep(0.5)
            time.sleep(3)
            marks = [time.monotonic()]
            for _ in range(kills):
                time.sleep(PERIOD_S)
                victim = min(int(line.pid) for line in read()[-9:])
                marks.append(time.monotonic())
                os.kill(victim, signal.SIGKILL)
            time.sleep(PERIOD_S)
            marks.append(time.monotonic())
        log = read()
    pauses = []
    for at in marks[1:-1]:
        # The step after the last one before the kill may have had the victim's gradients already.
        newer = max(line.step for line in log if line.at < at) + 2
        pauses.append(next((line.at for line in log if line.step >= newer), marks[-1]) - at)
    calm = mean(batches_per_s(log, at - 4, at) for at in marks[1:])
    return calm, batches_per_s(log, marks[min(kills, 1)], marks[-1]), pauses


def torchft(h: Harness) -> None:
    """a PyTorch perceptron with a kill every 15 s, on gradsync and on torchft"""
    h.show("plain wrapper", f"{train_in_pytorch(h, 'plain', 0, 0)[0]:.0f} batches/s")
    for mode, spares in (("shrink", 0), ("replace", 0), ("replace", 1), ("torchft", 0)):
        calm, disturbed, pauses = train_in_pytorch(h, mode, spares, kills_of(h))
        figure = (
            f"{disturbed:.0f} of {calm:.0f} batches/s, {disturbed / calm:.0%}; {median(pauses):.2f} s to a new step"
        )
        target = "" if mode == "torchft" else "at least 90%"
        h.show(mode + ", a spare" * spares, figure, target, not target or disturbed >= 0.9 * calm)
