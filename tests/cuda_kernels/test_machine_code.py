"""Checks the machine code that nvcc generates for the kernels.

KERNELS is their object file, NVCC the compiler, GPU_ARCHS the build's option, and TOOLS an environment with NVIDIA's
disassembler.
"""

import json
import os
import re
import subprocess
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def dump(option):
    (cuobjdump,) = Path(os.environ["TOOLS"]).glob("lib/*/site-packages/nvidia/*/bin/cuobjdump")
    path = f"{cuobjdump.parent}:{os.environ['PATH']}"
    return subprocess.check_output([cuobjdump, option, os.environ["KERNELS"]], env={"PATH": path}, text=True)


def architectures(option):
    return {int(arch) for arch in re.findall(r"sm_(\d+)\.(?:cubin|ptx)", dump(option))}


class MachineCode(unittest.TestCase):
    def test_the_default_build_has_code_from_turing_to_blackwell(self):
        if os.environ["GPU_ARCHS"] != "auto":
            self.skipTest("this build names its own architectures")
        known = subprocess.check_output([os.environ["NVCC"], "--list-gpu-code"], text=True).split()
        wanted = {arch for arch in (75, 80, 90, 100, 120) if f"sm_{arch}" in known}
        self.assertEqual(architectures("--list-elf"), wanted)
        self.assertEqual(architectures("--list-ptx"), {90, max(wanted)})

    def test_gpu_archs_defaults_to_auto(self):
        options = subprocess.check_output(["meson", "introspect", "--buildoptions", ROOT / "meson.build"], text=True)
        self.assertEqual([one["value"] for one in json.loads(options) if one["name"] == "gpu_archs"], [["auto"]])

    def test_no_registers_spill_and_four_blocks_fit_an_sm(self):
        usage = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", dump("-res-usage"))
        self.assertGreater(len(usage), 20)
        self.assertEqual([row for row in usage if int(row[1]) > 64 or row[2:] != ("0", "0")], [])

    def test_data_moves_in_128_bit_accesses(self):
        functions = [text.split(maxsplit=1) for text in dump("-sass").split("Function : ")[1:]]
        for kind, writes in {"Copy": True, "Sum": True, "Recode": True, "Squares": False, "Digest": False}.items():
            kernels = [(name, code) for name, code in functions if f"{kind}Kernel" in name]
            self.assertGreaterEqual(len(kernels), 4 if kind != "Recode" else 1)
            self.assertEqual([name for name, code in kernels if "LDG.E.128" not in code], [])
            self.assertEqual([name for name, code in kernels if writes and "STG.E.128" not in code], [])
