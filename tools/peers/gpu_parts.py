"""The measurements that need GPUs."""

import os

from harness import Harness, Unavailable, run, times_of


def kernels(h: Harness) -> None:
    """one GPU: the kernels on the traces' buckets, against a device-to-device copy"""
    for trace in h.traces:
        for row in run(h.bench("kernels", trace))["rows"]:
            share, judged = row["peer"]["speedup"], row["what"] in ("pack", "unpack")
            figure = f"{row['what']} runs at {share:.0%} of a copy's speed: {times_of(row)}"
            h.show(trace.stem, figure, "at least 90%" if judged else "", share >= 0.9 or not judged)


def nccl(h: Harness) -> None:
    """two GPUs: a step with views, against bare NCCL on the same buckets and on each layer"""
    if "NCCL_HOSTID" in os.environ:
        raise Unavailable("NCCL_HOSTID is set, so the ranks may be sharing a GPU")
    for trace in h.traces:
        layers, buckets = run(h.bench("trace", trace, "--backend", "nccl"))["rows"]
        ratio = 1 / buckets["peer"]["speedup"]
        h.show(trace.stem, f"{ratio:5.3f}x the same buckets: {times_of(buckets)}", "at most 1.02x", ratio <= 1.02)
        speedup = layers["peer"]["speedup"]
        h.show(trace.stem, f"{speedup:5.2f}x as fast as a call per layer: {times_of(layers)}", "faster", speedup > 1)


def launch(h: Harness) -> None:
    """2 ranks, which may share a GPU: the host's time to launch a bucket, against NCCL's own call"""
    row = run(h.bench("launch", "--backend", "nccl"))["rows"][1]
    extra = row["time_us"] - row["peer"]["time_us"]
    h.show("a bucket", f"{extra:5.1f} us above ncclAllReduce: {times_of(row)}", "at most 5", extra <= 5)
