"""The measurements of sending less and waiting less. Most run over MPI between two network namespaces."""

import json
import math
import re
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean, median

from harness import PEERS, TRACES, Command, Harness, Report, mpirun, output_of, run

LINK: Command = [PEERS / "two_hosts", "1gbit", 1]
# TCP, IP and Ethernet take 66 of every 1,514 bytes.
BYTES_PER_MS = 1e9 / 8 / 1e3 * 1448 / 1514


def replay(h: Harness, trace: Path, *options: str) -> Report:
    return run([*LINK, *h.replay(trace, *options)])


def step_ms(h: Harness, trace: Path, *options: str) -> float:
    return float(replay(h, trace, "--compute", "none", "--steps", "3", *options)["step_ms"])


def ddp_ms(h: Harness, trace: Path, *options: str) -> float:
    peer: Command = [h.python, PEERS / "ddp_peer.py", trace, "--launched", "10.0.0.1", "--steps", "3", *options]
    return float(run([*LINK, "env", "GLOO_SOCKET_IFNAME=wire", *peer])["sync_ms"])


def int8(h: Harness) -> None:
    """a step with the 8-bit wire at 1 Gbit/s, against our bf16 wire and against DDP with and without its fp16 hook"""
    for trace in (TRACES / "densenet121.jsonl", TRACES / "resnet50.jsonl")[: 1 if h.is_brief else 2]:
        for name, least, peer in (
            ("our bf16 wire", 1.8, partial(step_ms, h, trace, "--wire-dtype", "bf16")),
            ("fp16_compress_hook", 1.8, partial(ddp_ms, h, trace, "--fp16-hook")),
            ("plain DDP", 3.6, partial(ddp_ms, h, trace)),
        ):
            ratio, times = h.ratio(partial(step_ms, h, trace, "--wire-dtype", "int8"), peer)
            h.show(
                trace.stem, f"{1 / ratio:5.2f}x as fast as {name}: {times}", f"at least {least}x", ratio * least <= 1
            )


def best_schedule_ms(sizes: list[int], line: dict, time_scale: float) -> float:
    """The shortest iteration on two ranks if each gradient and each weight could travel by itself, with no latency.

    Each rank sends half of every tensor. Backward's gradients leave as they become ready, and the weights follow in
    registration order, each ahead of its own share of forward.
    """
    sending_ms = [size / 2 / BYTES_PER_MS for size in sizes]
    shares = [0.0] * len(sizes)
    reached_us = sent_ms = 0.0
    for index, at_us in line["ready"]:
        shares[index] += at_us - reached_us
        reached_us = at_us
        sent_ms = max(sent_ms, at_us / 1e3 * time_scale) + sending_ms[index]
    arrived_ms = forward_ms = 0.0
    for share, duration_ms in zip(shares, sending_ms, strict=True):
        arrived_ms += duration_ms
        forward_ms = max(forward_ms, arrived_ms) + share / reached_us * line["forward_us"] / 1e3 * time_scale
    return float(forward_ms + max(sent_ms, line["backward_us"] / 1e3 * time_scale))


def forward(h: Harness) -> None:
    """ResNet-50's sharded iteration at 1 Gbit/s with the allgather under forward, computing as long as it sends"""
    header, line, *_ = map(json.loads, (TRACES / "resnet50.jsonl").read_text().splitlines())
    sizes = [4 * math.prod(parameter["shape"]) for parameter in header["parameters"]]
    time_scale = sum(sizes) / BYTES_PER_MS / ((line["forward_us"] + line["backward_us"]) / 1e3)
    best_ms = best_schedule_ms(sizes, line, time_scale)
    with tempfile.NamedTemporaryFile("w") as trace:
        print(json.dumps(header), json.dumps(line), sep="\n", file=trace, flush=True)

        def iteration_ms(*options: str) -> float:
            common = ("--sharded", "--time-scale", f"{time_scale:.6f}", "--steps", "3")
            return float(replay(h, Path(trace.name), *common, *options)["iteration_ms"])

        overlapped = partial(iteration_ms, "--overlap-forward")
        ratio, times = h.ratio(overlapped, lambda: best_ms)
        h.show("resnet50", f"{ratio:5.3f}x the best schedule: {times}", "at most 1.05x", ratio <= 1.05)
        ratio, times = h.ratio(overlapped, iteration_ms)
        h.show("resnet50", f"{1 / ratio:5.2f}x as fast as without: {times}", "at least 1.15x", ratio * 1.15 <= 1)


def sparse(h: Harness) -> None:
    """a table of 1,000,000 x 64 with 4,096 rows used on each rank at 1 Gbit/s, against DDP's sparse gradients"""
    table = {"name": "table", "shape": [1_000_000, 64], "dtype": "f32", "sparse_rows": 4096}
    lines = [
        {"format": "gradsync-trace", "version": 2, "parameters": [table]},
        {"step": 0, "ready": [[0, 0, None, 4096]]},
    ]
    with tempfile.NamedTemporaryFile("w") as file:
        print(*map(json.dumps, lines), sep="\n", file=file, flush=True)
        trace, steps = Path(file.name), ("--steps", "25")
        ours = partial(replay, h, trace, "--compute", "none", *steps)
        ratio, times = h.ratio(lambda: float(ours()["step_ms"]), partial(ddp_ms, h, trace, *steps))
        h.show("embedding", f"{1 / ratio:5.2f}x as fast as DDP: {times}", "faster", ratio < 1)
        h.show("embedding", f"{ours()['sparse_bytes']:,} bytes sent by a rank, of a table of 256,000,000")


def comm_hook(h: Harness) -> None:
    """a step through a communication hook that only averages, against the built-in one, at 1 Gbit/s and on one host"""

    def on_one_host_ms(trace: Path, *options: str) -> float:
        return float(run(h.replay(trace, "--compute", "none", "--steps", "51", *options))["step_ms"])

    for place, measure in (("1gbit", partial(step_ms, h)), ("one host", on_one_host_ms)):
        for trace in (TRACES / "densenet121.jsonl", TRACES / "resnet50.jsonl"):
            ratio, times = h.ratio(partial(measure, trace, "--comm-hook"), partial(measure, trace))
            h.show(f"{place} {trace.stem}", f"{ratio:5.3f}x the built-in step: {times}", "at most 1.05x", ratio <= 1.05)
    for trace in (TRACES / "densenet121.jsonl", TRACES / "resnet50.jsonl"):
        reports = [run(mpirun(2, h.programs / "hook_peer", trace)) for _ in range(h.pairs)]
        ratio = median(report["hook_ms"] / report["built_in_ms"] for report in reports)
        h.show(f"one host {trace.stem}", f"{ratio:5.3f}x the built-in step, taking turns within one process")


def accuracy(h: Harness) -> None:
    """what the 8-bit wire costs in training, over 3 seeds: Fashion-MNIST's accuracy and a small GPT's loss"""

    def percent_right(seed: int, *options: str) -> float:
        output = output_of(mpirun(2, h.programs / "examples/fashion_mnist", "--seed", seed, *options))
        return float(re.findall(r"accuracy ([\d.]+)%", output)[-1])

    plain, coded = (mean(percent_right(seed, *wire) for seed in range(3)) for wire in ((), ("--int8-wire",)))
    h.show("Fashion-MNIST", f"{coded:.2f}% right against {plain:.2f}% in f32", "within 0.3", abs(coded - plain) <= 0.3)
    report = run(mpirun(2, "--bind-to", "none", h.python, PEERS / "gpt_loss.py"))
    plain, coded = mean(report["f32"]), mean(report["int8"])
    met = abs(coded / plain - 1) <= 0.005
    h.show("a small GPT", f"a loss of {coded:.4f} against {plain:.4f} in f32", "within 0.5%", met)
