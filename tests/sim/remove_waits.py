#!/usr/bin/env python3
"""Take out each wait between streams in turn, and see that a test on the simulated device then fails.

It works on a copy of the sources, and prints which tests noticed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Wait(NamedTuple):
    purpose: str
    file: str
    code: str
    without: str = ""


GROUP = "comm/group/process_group.cpp"
SUBMIT = "comm/group/submit.cpp"
LAUNCHER = "comm/nccl/launcher.cpp"
QUEUE = "comm/nccl/launch_queue.cpp"
PIPELINE = "comm/nccl/pipeline.cpp"
BRIDGE = "comm/host/device_bridge.cpp"
REDUCER = "reducer/step/step_runner.cpp"
RPC = "comm/rpc/cuda_context.cpp"
WAITS = [
    Wait("NCCL's stream waits for the caller's", LAUNCHER, "event_.make_stream_wait(stream_.view());"),
    Wait("the caller's stream waits for NCCL's", QUEUE, "end->event.make_stream_wait(stream)", "end->event.reached()"),
    Wait("packing waits for the caller's stream", LAUNCHER, "pipeline_.wait_stream(event_);"),
    Wait("a first round waits for NCCL's stream", PIPELINE, "event_.make_stream_wait(pack_stream_.view());"),
    Wait("NCCL waits for the packing", PIPELINE, "transform);\n  wait_for_pack_stream();", "transform);"),
    Wait("unpacking waits for NCCL", PIPELINE, "round->sent.make_stream_wait(pack_stream_.view());"),
    Wait("NCCL's stream waits for the unpacking", PIPELINE, "if (!stream_.dry_run()) wait_for_pack_stream();"),
    Wait("a barrier waits for the caller's stream", GROUP, "backend_->wait_stream(stream, false);"),
    Wait("the host waits for a barrier", GROUP, "backend_->synchronize(backend_->submit(", "(backend_->submit("),
    Wait("MPI's stream waits for the caller's", BRIDGE, "event_.make_stream_wait(producers_.view());"),
    Wait("MPI's worker waits for that stream", BRIDGE, "if (!marks_.front().reached()) return false;"),
    Wait("an operation waits for its stream", SUBMIT, "backend->wait_stream(producer, operation.captured);"),
    Wait(
        "a bucket waits for a hook's own stream",
        REDUCER,
        "if (other_stream) parts_.backend.wait_stream(stream, pass_.captured);",
    ),
    Wait("a bucket waits for a hook's per-thread stream", REDUCER, " || is_per_thread(stream)"),
    Wait(
        "a bucket waits for the pass's stream",
        REDUCER,
        "if (on_device_) parts_.backend.wait_stream(pass_.stream, pass_.captured);",
    ),
    Wait(
        "a pass that sends nothing waits for its stream",
        REDUCER,
        "{\n  parts_.backend.wait_stream(pass_.stream, pass_.captured);",
        "{",
    ),
    Wait("a step waits for an accumulating pass", REDUCER, "parts_.backend.wait_stream(pass_.stream, false);"),
    Wait(
        "a captured accumulating pass is joined back",
        REDUCER,
        "parts_.backend.make_stream_wait(result_.last, stream);\n  } else",
        "std::ignore = stream;\n  } else",
    ),
    Wait(
        "the stream of finish waits for the step",
        REDUCER,
        "without_lock(lock, [&] { parts_.backend.make_stream_wait(result_.last, stream); });",
    ),
    Wait(
        "a stream waits for what arrives for it", RPC, "if (tensor.stream != stream) order(stream_of(tensor), stream);"
    ),
    Wait("a tensor leaves after its producer", RPC, "order(producer, outbound);"),
    Wait("and, with no owner, before it is overwritten", RPC, "if (may_change) order(outbound, producer);"),
    Wait(
        "memory is kept for the stream that reads it",
        RPC,
        "in_use_on(stream, guard != nullptr ? tensor.owner : Disposal::foreign(tensor.owner))",
        "tensor.owner",
    ),
]


SUITES = {"suite-sim, 2 ranks": "tests/suite-sim", "autograd-sim": "tests/reducer/autograd/autograd-sim"}


def failing_tests(copy: Path, suite: str) -> list[str]:
    subprocess.run(["ninja", "-C", copy / "build", SUITES[suite]], check=True, stdout=subprocess.DEVNULL)
    command = ["meson", "test", "-C", str(copy / "build"), "--no-rebuild", "-v", suite]
    command += ["--test-args=--gtest_filter=*Streams*:Packing*:NcclGraphs.ACaptureMayEnd*"]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    if "passed, " not in output:
        sys.exit(f"the suite did not run to its end:\n{output}")
    return sorted(set(re.findall(r"^(\S+): FAILED", output, re.MULTILINE)))


def main() -> int:
    unnoticed = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "gradsync"
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns("build", "build-*", ".*"))
        os.chdir(copy)
        subprocess.run(
            ["meson", "setup", "build", "-Dtests=true", "-Dnccl=enabled", "-Dmpi=enabled"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        if failed := [test for suite in SUITES for test in failing_tests(copy, suite)]:
            sys.exit(f"with every wait in place, these fail: {failed}")
        for wait in WAITS:
            original = (copy / wait.file).read_text()
            if original.count(wait.code) != 1:
                sys.exit(f"{wait.file} must have {wait.code!r} exactly once")
            (copy / wait.file).write_text(original.replace(wait.code, wait.without))
            failed = failing_tests(copy, "autograd-sim" if wait.file == RPC else "suite-sim, 2 ranks")
            (copy / wait.file).write_text(original)
            unnoticed += not failed
            print(
                f"{wait.purpose}: {f'{len(failed)} fail, such as {failed[0]}' if failed else 'UNNOTICED'}", flush=True
            )
    return 1 if unnoticed else 0


if __name__ == "__main__":
    sys.exit(main())
