"""Measure gradsync beside its peers on this machine. Exits 1 if a target is missed.

Each ratio is the median over alternating pairs of runs. A part that lacks its hardware says "not measured".
"""

import argparse
import subprocess
import sys
from pathlib import Path

import gpu_parts as gpu
import host_parts as host
import link_parts as link
import recovery_parts as elastic
import tuning_parts as tuning
from harness import PEERS, TRACES, Harness, Unavailable

PARTS = {
    part.__name__: part
    for part in (
        *(host.shared, host.inplace, host.allreduce, gpu.kernels, gpu.nccl, gpu.launch, host.hook, host.ranks),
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
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART")
    parser.add_argument("--traces", nargs="+", type=Path, default=sorted(TRACES.glob("*.jsonl")), metavar="FILE")
    parser.add_argument("--pairs", type=int, default=5, choices=range(1, 100), metavar="N", help="default 5")
    parser.add_argument("--python", default=sys.executable, help=f"a Python for the parts {', '.join(IMPORTS)}")
    parser.add_argument("--programs", type=Path, default=PEERS.parent.parent / "build/tools", metavar="FOLDER")
    args = parser.parse_args()
    for modules in (IMPORTS[name] for name in args.parts if name in IMPORTS):
        if subprocess.run([args.python, "-c", f"import {modules}"], capture_output=True, check=False).returncode:
            parser.error(f"{args.python} cannot import {modules}: name another with --python, or choose --parts")

    harness = Harness(args.programs, args.traces, args.pairs, args.python)
    for name in args.parts:
        print(f"# {name}: {PARTS[name].__doc__}", flush=True)
        try:
            PARTS[name](harness)
        except Unavailable as reason:
            print(f"not measured: {reason}", flush=True)
    return 1 if harness.missed else 0


if __name__ == "__main__":
    sys.exit(main())
