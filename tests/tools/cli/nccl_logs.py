"""Writes what nccl-tests prints, for a link whose allreduce takes 30 us and 40 GB/s of bus bandwidth."""

import json
from dataclasses import dataclass
from typing import Any

SIZES = tuple(2**power for power in range(3, 29))
ELEMENT_BYTES = {"int8": 1, "half": 2, "float": 4, "double": 8}


def fitted(value: float, width: int) -> str:
    """With as many decimals as fit, up to two."""
    return next(text for decimals in (2, 1, 0) if len(text := f"{value:{width}.{decimals}f}") <= width)


@dataclass
class Run:
    ranks: int = 16
    hosts: int = 2
    collective: str = "all_reduce"
    sizes: tuple[int, ...] = SIZES
    slowdown: float = 1
    first_host: int = 0
    round_robin: bool = False
    dtype: str = "float"
    op: str = "sum"
    # "2017" has milliseconds, "2019" no root column, and "per-iteration" and "cputime" are the options -I 1 and -C 1.
    style: str = "current"

    def bus_factor(self) -> float:
        share = 1 - 1 / self.ranks
        return {"all_reduce": 2 * share, "all_gather": share, "reduce_scatter": share}.get(self.collective, 1)

    def time_us(self, size: int, in_place: bool = True) -> float:
        return (30 + size * self.bus_factor() / 40e3) * self.slowdown * (1 if in_place else 1.02)

    def figures(self, size: int, in_place: bool) -> tuple[float, float, float]:
        time_us = self.time_us(size, in_place)
        return time_us, size / time_us / 1e3, size / time_us / 1e3 * self.bus_factor()

    def place(self, rank: int) -> tuple[str, int]:
        each = self.ranks // self.hosts
        host, device = (rank % self.hosts, rank // self.hosts) if self.round_robin else divmod(rank, each)
        return f"node{self.first_host + host}", device

    def devices(self) -> list[str]:
        lines = []
        for rank in range(self.ranks):
            host, device = self.place(rank)
            process = {"2017": "", "2019": f"Pid {100 + rank:6} "}.get(self.style, f"Group  0 Pid {100 + rank:6} ")
            lines.append(f"#  Rank {rank:2} {process}on {host:>10} device {device:2} [0000:{device:02x}:00] A GPU")
        return lines

    def header(self) -> list[str]:
        time = "cputime" if self.style == "cputime" else "time"
        group = f"{time} algbw busbw #wrong" + (" i_min i_max i_p99 i_cv%" if self.style == "per-iteration" else "")
        return ["#", "#     out-of-place     in-place", f"# size count type redop root {group} {group}"]

    def group(self, size: int, in_place: bool) -> str:
        time_us, algbw, busbw = self.figures(size, in_place)
        time = {"2017": f"{time_us / 1e3:7.3f}", "cputime": "   6.00"}.get(self.style, fitted(time_us, 7))
        text = f"  {time}  {fitted(algbw, 6)}  {fitted(busbw, 6)}  {'2e-07' if self.style[0] == '2' else 0:>6}"
        if self.style == "per-iteration":
            text += "".join(f"  {fitted(time_us * share, 7)}" for share in (0.9, 1.3, 1.3)) + "     4.00"
        return text

    def head(self, size: int) -> dict[str, Any]:
        shares = self.ranks if self.collective in ("all_gather", "reduce_scatter") else 1
        return {
            "size": size,
            "count": size // ELEMENT_BYTES[self.dtype] // shares,
            "type": self.dtype,
            "redop": "none" if self.collective in ("all_gather", "broadcast") else self.op,
            "root": f"{0 if self.collective in ('reduce', 'broadcast') else -1:6}",
        }

    def rows(self) -> list[str]:
        layout = "{size:12}  {count:12}  {type:>8}  {redop:>6}" + ("" if self.style[0] == "2" else "  {root}")
        return [layout.format(**self.head(s)) + self.group(s, False) + self.group(s, True) for s in self.sizes]

    def lines(self, listed: list[str] | None = None) -> list[str]:
        start = ["# nThread 1 nGpus 1 minBytes 8 maxBytes 268435456 step: 2(factor) iters: 20", "# Using devices"]
        end = ["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 9.76937", "#"]
        return start + (self.devices() if listed is None else listed) + self.header() + self.rows() + end

    def text(self, listed: list[str] | None = None) -> str:
        return "\n".join(self.lines(listed)) + "\n"

    def json(self, gpus_per_process: int = 1) -> str:
        def result(size: int) -> dict[str, Any]:
            keys = ("cpu_time" if self.style == "cputime" else "time", "alg_bw", "bus_bw")
            return self.head(size) | {
                name: dict(zip(keys, (round(x, 6) for x in self.figures(size, name == "in_place")), strict=True))
                for name in ("out_of_place", "in_place")
            }

        devices = [
            {"rank": rank, "group": 0, "hostname": self.place(rank)[0], "device": self.place(rank)[1]}
            for rank in range(0, self.ranks, gpus_per_process)
        ]
        config = {"nthreads": 1, "ngpus": gpus_per_process, "devices": devices}
        results = [result(size) for size in self.sizes]
        return json.dumps({"version": 1, "args": [f"./{self.collective}_perf"], "config": config, "results": results})
