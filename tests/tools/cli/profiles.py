"""Writes small profiles in the shape of PyTorch's. `python3 profiles.py FOLDER` leaves one of each kind there."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HOOK = "torch::autograd::AccumulateGrad"
NODE = f"autograd::engine::evaluate_function: {HOOK}"
SHAPES: tuple[list[int], ...] = ([10], [10, 4], [4], [4, 4], [])

Event = dict[str, Any]
Shapes = Sequence[list[int]]


def event(name: str, at: float, duration: float, category: str = "cpu_op", thread: int | str = 7, **args: Any) -> Event:
    return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread, "ts": at, "dur": duration, "args": args}


def hook(at: float, shape: list[int], dtype: str = "float", thread: int | str = 7) -> list[Event]:
    """It ends 5 us after `at`, and its node 10 us after."""
    inputs: dict[str, Any] = {"Input Dims": [shape], "Input type": [dtype]}
    return [event(NODE, at, 10, thread=thread), event(HOOK, at + 1, 4, thread=thread, **inputs)]


def kernel(launched: float, end: float, correlation: int, name: str = "add_kernel") -> list[Event]:
    return [
        event("cudaLaunchKernel", launched, 1, "cuda_runtime", correlation=correlation),
        event(name, end - 2, 2, "kernel", "stream 7", correlation=correlation),
    ]


def step(number: int, shapes: Shapes = SHAPES, on_device: bool = False) -> list[Event]:
    """Backward begins after 1000 us, with a hook every 100 us on the host and every 1000 us on the device."""
    begin = 1.7e15 + 20_000 * number
    events = [event(f"ProfilerStep#{number}", begin, 19_000, "user_annotation")]
    for i, shape in enumerate(shapes):
        at = begin + 1000 + 100 * i
        events += hook(at, shape)
        if on_device:
            events += kernel(at + 2, begin + 2000 + 1000 * i, 100 * number + 2 * i)
            events += kernel(at + 7, begin + 18_000, 100 * number + 2 * i + 1, "ncclDevKernel_AllReduce_Sum_f32")
    return events


def kineto(events: list[Event], rank: int | None = None, size: int = 1) -> dict[str, Any]:
    job = {} if rank is None else {"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": size}}
    return {"schemaVersion": 1, "traceEvents": events} | job


def execution_trace(steps: int, old: bool) -> dict[str, Any]:
    def node(name: str, shapes: Shapes = (), types: Sequence[str] = ()) -> Event:
        inputs = {"input_shapes": shapes, "input_types": types}
        return {"name": name} | (inputs if old else {"inputs": {"values": [], "shapes": shapes, "types": types}})

    nodes = []
    for number in range(steps):
        nodes.append(node(f"ProfilerStep#{number}"))
        nodes += [one for shape in SHAPES for one in (node(NODE), node(HOOK, [shape], ["Tensor(float)"]))]
    numbered = [one | {"id": i + 3} for i, one in enumerate(nodes)]
    return {"schema": "1.0.1" if old else "1.1.1-chakra.0.0.4", "nodes": numbered[::-1]}


if __name__ == "__main__":
    samples = [kineto(step(1)), kineto(step(1, on_device=True) + step(2, SHAPES[1:]), 1, 2)]
    for index, sample in enumerate([*samples, execution_trace(2, old=True), execution_trace(1, old=False)]):
        Path(sys.argv[1], f"profile{index}.json").write_text(json.dumps(sample, separators=(",", ":")))
