"""What a trace with explicit values must reduce to, worked out serially, and how a dump compares with that."""

import itertools
import json
import math
import struct
from pathlib import Path

CODES = {"f64": "d", "f32": "f", "f16": "e"}
WIDTHS = {"f64": 8, "f32": 4, "f16": 2, "bf16": 2}

Pattern = list[float]  # repeats to fill a tensor


def rounded(value: float, dtype: str) -> float:
    """`value` in `dtype`, to nearest even."""
    if not math.isfinite(value):
        return value
    if dtype == "bf16":
        bits = struct.unpack("<I", struct.pack("<f", value))[0]
        return struct.unpack("<f", struct.pack("<I", (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000))[0]
    try:
        return struct.unpack("<" + CODES[dtype], struct.pack("<" + CODES[dtype], value))[0]
    except OverflowError:
        return math.copysign(math.inf, value)


def decoded(raw: bytes, dtype: str) -> Pattern:
    if dtype == "bf16":
        return [struct.unpack("<f", b"\0\0" + raw[i : i + 2])[0] for i in range(0, len(raw), 2)]
    return [value for (value,) in struct.iter_unpack("<" + CODES[dtype], raw)]


def added(a: Pattern, b: Pattern, dtype: str) -> Pattern:
    return [rounded(a[i % len(a)] + b[i % len(b)], dtype) for i in range(math.lcm(len(a), len(b)))]


def passes_by_step(lines: list[dict], ranks: int) -> dict[int, dict[int, dict]]:
    recorded = 1 + max(line["rank"] for line in lines) if all("rank" in line for line in lines) else ranks
    steps: dict[int, dict[int, dict]] = {}
    for line in sorted(lines, key=lambda line: (line["step"], "rank" in line)):
        for rank in range(ranks):
            if line.get("rank", rank % recorded) == rank % recorded:
                steps.setdefault(line["step"], {})[rank] = line
    return steps


def mean(held: dict[int, Pattern], weights: dict[int, float], dtype: str) -> Pattern:
    """Summed in rank order in f32 (f64 for f64), divided, then rounded to `dtype`."""
    wide = "f64" if dtype == "f64" else "f32"
    total = [0.0]
    for rank in sorted(held):
        total = added(total, [rounded(value * weights[rank], wide) for value in held[rank]], wide)
    return [rounded(rounded(value / sum(weights.values()), wide), dtype) for value in total]


def reference(header: dict, lines: list[dict], ranks: int) -> dict[str, dict[int, Pattern]]:
    """Dump file name -> parameter index -> its reduced gradient."""
    dtypes = [parameter["dtype"] for parameter in header["parameters"]]
    files: dict[str, dict[int, Pattern]] = {}
    held: dict[int, dict[int, Pattern]] = {}
    for step, passes in passes_by_step(lines, ranks).items():
        for rank, line in passes.items():
            for index, _, values in line["ready"]:
                fresh = [rounded(float(v), dtypes[index]) for v in (values if isinstance(values, list) else [values])]
                by_rank = held.setdefault(index, {})
                by_rank[rank] = added(by_rank.get(rank, [0.0]), fresh, dtypes[index])
        if all(line.get("sync", True) for line in passes.values()):
            weights = {rank: line.get("weight", 1) for rank, line in passes.items()}
            if sum(weights.values()) > 0 and not any(line.get("abandon") for line in passes.values()):
                result = {index: mean(by_rank, weights, dtypes[index]) for index, by_rank in held.items()}
                files |= {f"step-{step}.rank-{rank}.safetensors": result for rank in passes}
            held = {}
    return files


def compare_dump(path: Path, parameters: list[dict], expected: dict[int, Pattern]) -> str | None:
    if not path.exists():
        return f"{path.name} is missing"
    blob = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", blob)[0]
    tensors = json.loads(blob[8:start])
    tensors.pop("__metadata__", None)
    names = {parameters[index]["name"] for index in expected}
    if set(tensors) != names:
        return f"{path.name}: wrongly present or absent: {sorted(set(tensors) ^ names)}"
    for index, pattern in expected.items():
        name, shape, dtype = (parameters[index][key] for key in ("name", "shape", "dtype"))
        begin, end = tensors[name]["data_offsets"]
        raw, period = blob[start + begin : start + end], len(pattern) * WIDTHS[dtype]
        if (tensors[name]["shape"], tensors[name]["dtype"], len(raw)) != (
            shape,
            dtype.upper(),
            math.prod(shape) * WIDTHS[dtype],
        ):
            return f"{path.name}: {name} has the wrong shape, type or size"
        got = decoded(raw[: max(period, 1024)], dtype)
        if not all(a == b or (math.isnan(a) and math.isnan(b)) for a, b in zip(got, itertools.cycle(pattern))):
            return f"{path.name}: {name} is {got[:6]}, should be {pattern[:6]}"
        if len(raw) > 1024 and raw[period:] != raw[:-period]:
            return f"{path.name}: {name} starts right and goes wrong further in"
    return None
