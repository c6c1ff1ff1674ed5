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


NCCL = "comm/nccl/nccl_backend.cpp"
LAUNCHER = "comm/nccl/launcher.cpp"
QUEUE = "comm/nccl/launch_queue.cpp"
PIPELINE = "comm/nccl/pipeline.cpp"
BRIDGE = "comm/host/device_bridge.cpp"
REDUCER = "reducer/step/step_runner.cpp"
RPC = "comm/rpc/cuda_context.cpp"
WAITS = [
    Wait("NCCL's stream waits for the caller's", LAUNCHER, "followed_.make_stream_wait(stream_.view());"),
    Wait("the caller's stream waits for NCCL's", QUEUE, "end->event.make_stream_wait(stream)", "end->event.reached()"),
    Wait("packing waits for the caller's stream", LAUNCHER, "pipeline_.wait_stream(followed_);"),
    Wait("a first round waits for NCCL's stream", PIPELINE, "event_.make_stream_wait(side_.view());"),
    Wait("NCCL waits for the packing", PIPELINE, "transform);\n  join_side_stream();", "transform);"),
    Wait("unpacking waits for NCCL", PIPELINE, "round->sent.make_stream_wait(side_.view());"),
    Wait("NCCL's stream waits for the unpacking", PIPELINE, "if (!stream_.rehearsal()) join_side_stream();"),
    Wait("NCCL's barrier follows the stream", NCCL, "    wait_stream(stream, false);"),
    Wait("NCCL's barrier waits on the host", NCCL, "    synchronize(ticket);", "std::ignore = ticket;"),
    Wait("MPI's gate waits for the caller's stream", BRIDGE, "followed_.make_stream_wait(gate_.view());"),
    Wait("MPI's worker waits for the gate", BRIDGE, "if (!marks_.front().reached()) return false;"),
    Wait("MPI's barrier follows the stream", "comm/host/host_backend.cpp", "    wait_stream(stream, false);"),
    Wait("an operation follows its stream", "comm/group/submit.cpp", "backend->wait_stream(followed, operation.captured);"),
    Wait("a hook's own stream is followed", REDUCER, "if (other_stream) backend_->wait_stream(stream, pass_.captured);"),
    Wait("so is a per-thread stream", REDUCER, " || is_per_thread(stream)"),
    Wait("a bucket follows the pass", REDUCER, "if (on_device_) backend_->wait_stream(pass_.stream, pass_.captured);"),
    Wait("so does a pass that sends nothing", REDUCER, "{\n  backend_->wait_stream(pass_.stream, pass_.captured);", "{"),
    Wait("an accumulating pass is followed", REDUCER, "backend_->wait_stream(pass_.stream, false);"),
    Wait(
        "a captured one is joined back",
        REDUCER,
        "backend_->order(pass_.ticket, stream);\n  } else",
        "std::ignore = stream;\n  } else",
    ),
    Wait("finish orders the stream", REDUCER, "backend_->order(pass_.ticket, stream);\n    if", "if"),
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
