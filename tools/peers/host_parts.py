"""The measurements that need no GPU. Unless a part says otherwise, it has 2 ranks on one host over MPI, with views."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import probes
from harness import PEERS, TRACES, Command, Harness, is_f32, mpirun, run, times_of

# mpi_peer is slow on larger ones.
SMALL_TRACES = ("densenet121", "resnet50")


def against_mpi_peer(h: Harness, trace: Path, figure: str, *options: str) -> tuple[float, str]:
    peer = mpirun(2, h.programs / "mpi_peer", h.bare_step(trace)["gradient_bytes"], figure)
    return h.ratio(lambda: h.bare_step(trace, *options)["step_ms"], lambda: run(peer)[figure])


def shared(h: Harness) -> None:
    """a step with no computing, against a bare f32 loop over the same bytes of shared memory"""
    for trace in h.few_traces(SMALL_TRACES):
        # Half of switch-moe is unused in a step and must be zeroed, which the peer does not do.
        most = 1.1 if is_f32(trace) and trace.stem != "switch-moe" else 1.5
        ratio, times = against_mpi_peer(h, trace, "shared_ms")
        h.show(trace.stem, f"{ratio:5.2f}x the shared-memory loop: {times}", f"at most {most}x", ratio <= most)


def mpi(h: Harness) -> None:
    """the same step against hand-chunked MPI, and against reading and writing the gradients once"""
    for trace in (trace for trace in h.few_traces(SMALL_TRACES) if is_f32(trace) and trace.stem != "switch-moe"):
        ratio, times = against_mpi_peer(h, trace, "mpi_chunked_ms")
        h.show(trace.stem, f"{1 / ratio:5.2f}x as fast as chunked MPI: {times}", "at least 1.8x", 1 / ratio >= 1.8)
        ratio, times = against_mpi_peer(h, trace, "limit_ms")
        h.show(trace.stem, f"{ratio:5.2f}x the memory limit: {times}", "at most 1.5x", ratio <= 1.5)


def inplace(h: Harness) -> None:
    """the same step on the caller's own memory, against hand-chunked MPI"""
    for trace in filter(is_f32, h.few_traces(SMALL_TRACES)):
        ratio, times = against_mpi_peer(h, trace, "mpi_chunked_ms", "--storage", "inplace")
        h.show(trace.stem, f"{1 / ratio:5.2f}x as fast in place as chunked MPI: {times}", "at least 1x", ratio <= 1)


def hook(h: Harness) -> None:
    """what mark_ready costs its caller"""
    quiet, launching = run(h.bench("launch", "--backend", "mpi"))["rows"]
    h.show("mark_ready", f"{quiet['time_us'] * 1e3:5.0f} ns with no launch", "under 100", quiet["time_us"] < 0.1)
    h.show("mark_ready", f"{launching['time_us'] * 1e3:5.0f} ns with a launch")
    thread_us = run([h.programs / "thread_peer"])["thread_us"]
    h.show("a thread", f"{thread_us:5.1f} us to start, poll and join, as non-blocking NCCL does for a launch")


def ranks(h: Harness) -> None:
    """ResNet-50's step at 3 to 8 ranks, against MPI_Allreduce on the same buckets"""
    step = h.bench("trace", TRACES / "resnet50.jsonl", "--backend", "mpi", "-n", 2, "-w", 1)
    for count in (3, 8) if h.is_brief else (3, 4, 6, 8):
        row = run(mpirun(count, "--bind-to", "none", *step))["rows"][1]
        h.show(f"{count} ranks", f"{row['peer']['speedup']:5.2f}x as fast as MPI_Allreduce: {times_of(row)}")


def network(h: Harness) -> None:
    """DenseNet-121's step between two network namespaces over TCP, against the same"""
    step = ["trace", str(TRACES / "densenet121.jsonl"), "--backend", "mpi", "-n", "1", "-w", "1"]
    for rate, per_host in (("1gbit", 1), ("1gbit", 2), ("10gbit", 1)):
        for wire in ("f32", "bf16"):
            row = run([PEERS / "two_hosts", rate, per_host, *h.bench(*step, "--wire-dtype", wire)])["rows"][1]
            figure = f"{row['peer']['speedup']:5.2f}x as fast as MPI_Allreduce: {times_of(row)}"
            h.show(f"{rate} 2x{per_host} {wire}", figure)


def ucx(h: Harness) -> None:
    """a step with no computing over UCX, against the same over MPI, on one host and between network namespaces"""

    def step(launcher: Command, address: str, trace: Path, steps: int, backend: str) -> float:
        replay = h.replay(trace, "--compute", "none", "--steps", str(steps))
        replay[replay.index("mpi")] = backend
        return float(run([*launcher, "env", f"MASTER_ADDR={address}", *replay])["step_ms"])

    densenet, resnet = TRACES / "densenet121.jsonl", TRACES / "resnet50.jsonl"
    places: list[tuple[str, Command, str, int]] = [
        ("one host", mpirun(2, "--bind-to", "none"), "127.0.0.1", 25),
        ("1gbit", [PEERS / "two_hosts", "1gbit", 1], "10.0.0.1", 5),
        ("no limit", [PEERS / "two_hosts", "none", 1], "10.0.0.1", 15),
    ]
    for place, launcher, address, steps in places:
        for trace in (densenet,) if h.is_brief else (densenet, resnet):
            over = partial(step, launcher, address, trace, steps)
            ratio, times = h.ratio(partial(over, "ucx"), partial(over, "mpi"))
            h.show(f"{place} {trace.stem}", f"{ratio:5.2f}x the time over MPI: {times}", "at most 1.05x", ratio <= 1.05)


def ddp(h: Harness) -> None:
    """a step with no computing, against PyTorch DDP's best mode"""

    def compare(trace: Path) -> tuple[float, str]:
        peer = [h.python, str(PEERS / "ddp_peer.py"), str(trace)]
        return h.ratio(lambda: h.bare_step(trace)["step_ms"], lambda: run(peer)["sync_ms"])

    for trace in h.few_traces():
        ratio, times = compare(trace)
        h.show(trace.stem, f"{1 / ratio:5.2f}x as fast as DDP: {times}", "at least 5x", 1 / ratio >= 5)


def adapter(h: Harness) -> None:
    """what the PyTorch wrapper adds to a real model's step, against what DDP adds"""
    for model, share, target in (("resnet18", 1 / 3, "a third"), ("gpt2", 1 / 3, "a third"), ("tiny", 1, "as much")):
        report = run(mpirun(2, "--bind-to", "none", h.python, PEERS / "adapter_peer.py", model))
        for suffix, zeroing in (("", "None"), ("_kept", "zeros")):
            bare, ours, theirs = (report[f"{name}_ms{suffix}"] for name in ("bare", "gradsync", "ddp"))
            figure = f"{ours / theirs:5.2f} of what DDP adds: {ours:.1f} ms against {theirs:.1f}, to {bare:.1f}"
            h.show(f"{model}, {zeroing}", figure, f"at most {target}", ours <= theirs * share)
        bare, ours, theirs = (report[f"{name}_rate"] for name in ("bare", "gradsync", "ddp"))
        h.show(
            f"{model}, steps a second", f"{ours / theirs:5.2f}x DDP: {ours:.1f} against {theirs:.1f}, bare {bare:.1f}"
        )


def calls(h: Harness) -> None:
    """a call with a host tensor each way, against a bare MPI round trip and against torch.distributed.rpc"""

    def trip_ms(command: Command) -> Callable[[], float]:
        return lambda: run(command)["trip_ms"]

    for what, size_bytes in (("4 MiB", 4 << 20), ("empty", 0)):
        ours, bare = (trip_ms(mpirun(2, h.programs / "call_peer", name, size_bytes)) for name in ("gradsync", "mpi"))
        ratio, times = h.ratio(ours, bare)
        h.show(
            what,
            f"{ratio:5.2f}x a bare round trip: {times}",
            "at most 1.5x" if size_bytes else "",
            ratio <= 1.5 or not size_bytes,
        )
        ratio, times = h.ratio(ours, trip_ms([h.python, PEERS / "call_peer.py", size_bytes]))
        h.show(what, f"{1 / ratio:5.2f}x as fast as torch.distributed.rpc: {times}")


def overlap(h: Harness) -> None:
    """ResNet-50's exposed time while backward computes, against its step with no computing"""
    trace = TRACES / "resnet50.jsonl"
    computing = h.replay(trace, "--steps", "9")
    ratio, times = h.ratio(lambda: run(computing)["exposed_ms"], lambda: h.bare_step(trace)["step_ms"])
    h.show(trace.stem, f"{ratio:6.1%} of the step is exposed: {times}", "at most 10%", ratio <= 0.1)


def idle(h: Harness) -> None:
    """the share of a core that a worker thread takes while it waits"""
    # Rank 0's worker waits for rank 1, whose worker is idle.
    lines: list[dict] = [
        {"format": "gradsync-trace", "version": 1, "parameters": [{"name": "w", "shape": [1], "dtype": "f32"}]}
    ]
    lines += [{"step": 0, "rank": rank, "ready": [[0, rank * 3e6]], "backward_us": 3e6} for rank in (0, 1)]
    with tempfile.NamedTemporaryFile("w") as trace:
        print(*map(json.dumps, lines), sep="\n", file=trace, flush=True)
        share = probes.busiest_worker_seconds(h.replay(Path(trace.name))) / 3
    h.show("a straggler", f"{share:6.2%} of a core for the busiest worker thread", "under 2%", share < 0.02)


def memory(h: Harness) -> None:
    """what a rank holds beyond GPT-2's gradients"""
    trace = TRACES / "gpt2.jsonl"
    gradients = h.bare_step(trace)["gradient_bytes"]
    for storage in ("views", "inplace"):
        peak = probes.peak_bytes_per_rank(h.replay(trace, "--compute", "none", "--storage", storage))
        extra = (peak - gradients) / 2**20
        h.show(trace.stem, f"{extra:5.1f} MiB a process beyond the gradients, {storage}", "at most 64", extra <= 64)
