"""Measure gradsync beside its peers on this machine. Exits 1 if a target is missed.

Each ratio is the median over alternating pairs of runs. A part that lacks its hardware says "not measured".
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import allreduce_parts as sizes
import gpu_parts as gpu
import host_parts as host
import link_parts as link
import page
import recovery_parts as elastic
import tuning_parts as tuning
from harness import PEERS, TRACES, Harness, Unavailable

PARTS = {
    part.__name__: part
    for part in (
        *(host.shared, host.inplace, sizes.allreduce, gpu.kernels, gpu.nccl, gpu.launch, host.hook, host.ranks),
        *(host.mpi, host.network, host.ucx, host.overlap, host.idle, host.memory, host.ddp, host.adapter, host.calls),
        *(link.int8, link.accuracy, link.forward, link.sparse, link.comm_hook),
        *(elastic.recovery, elastic.torchft),
        *(tuning.predict, tuning.tune, tuning.profiles),
    )
}
IMPORTS = dict.fromkeys(("ddp", "calls", "int8", "sparse"), "torch")
IMPORTS |= {"adapter": "gradsync, torchvision, transformers", "accuracy": "gradsync, transformers"}
IMPORTS["torchft"] = "gradsync, torchft"


def main() -> int:
    parser = argparse.ArgumentParser(
        "tools/benchmark",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:<10} {part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART")
    which.add_argument("--page", action="store_true", help="run what docs/performance.md shows, and rewrite its tables")
    parser.add_argument("--traces", nargs="+", type=Path, default=sorted(TRACES.glob("*.jsonl")), metavar="FILE")
    parser.add_argument("--pairs", type=int, choices=range(1, 100), metavar="N", help="default 5, or 3 with --page")
    parser.add_argument("--python", default=sys.executable, help=f"a Python for the parts {', '.join(IMPORTS)}")
    parser.add_argument("--programs", type=Path, default=PEERS.parent.parent / "build/tools", metavar="FOLDER")
    args = parser.parse_args()
    if args.page:
        args.parts = [name for name in page.sections_of(page.PAGE.read_text()) if name != "machine"]
    for modules in (IMPORTS[name] for name in args.parts if name in IMPORTS):
        if subprocess.run([args.python, "-c", f"import {modules}"], capture_output=True, check=False).returncode:
            parser.error(f"{args.python} cannot import {modules}: name another with --python, or choose --parts")

    harness = Harness(args.programs, args.traces, args.pairs or (3 if args.page else 5), args.python, args.page)
    began, commit, sections = time.monotonic(), page.commit(), {}
    for name in args.parts:
        print(f"# {name}, after {time.monotonic() - began:.0f} s: {PARTS[name].__doc__}", flush=True)
        try:
            PARTS[name](harness)
        except Unavailable as reason:
            print(f"not measured: {reason}", flush=True)
            harness.rows.append(["", f"not measured: {reason}", ""])
        except SystemExit as failure:
            # One peer's failure does not cost the figures of all other parts.
            print(failure, file=sys.stderr, flush=True)
            harness.show("", "not measured: a program failed", "runs to its end", met=False)
        sections[name] = harness.take_markdown()
    if args.page:
        sections["machine"] = page.machine(commit, (time.monotonic() - began) / 60)
        page.PAGE.write_text(page.filled(page.PAGE.read_text(), sections))
        for name, text in harness.files.items():
            page.PAGE.with_name(name).write_text(text)
    return 1 if harness.missed else 0


if __name__ == "__main__":
    sys.exit(main())
