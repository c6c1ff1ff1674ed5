"""Builds programs with CMake against an installed gradsync and the libtorch in PyTorch's wheel, and runs them."""

import difflib
import os
import re
import shutil
import subprocess
import unittest
from pathlib import Path

from plain_ranks import LOOPBACK, run_ranks

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
EXAMPLE = ROOT / "tools/examples/libtorch"
BUILD = Path(os.environ["BUILD"])
# The folder is the same in every run, so that ccache can spare the next run from compiling libtorch's headers.
FOLDER = BUILD / "tests/tools/libtorch/run"
PREFIX = FOLDER / "root" / os.environ["INSTALL_PREFIX"].lstrip("/")
ON_ONE_CORE = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def shell(script, folder):
    (torch,) = BUILD.glob("python/lib/python3*/site-packages/torch")
    variables = {
        "PREFIX": str(PREFIX),
        "TORCH": str(torch),
        "PATH": f"{BUILD / 'tools'}:{os.environ['PATH']}",
        "gradsync_DIR": str(PREFIX / os.environ["INSTALL_LIBDIR"] / "cmake/gradsync"),
        "CMAKE_GENERATOR": "Ninja",
        "CMAKE_BUILD_PARALLEL_LEVEL": "1",
        "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or "",
    }
    env = os.environ | LOOPBACK | ON_ONE_CORE | variables
    result = subprocess.run(["bash", "-euc", script], cwd=folder, env=env, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise AssertionError(f"{script}\n{result.stdout[-6000:]}{result.stderr[-4000:]}")
    return result.stdout


def setUpModule():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    shell(f"meson install -C '{BUILD}' --no-rebuild --quiet --destdir '{FOLDER / 'root'}'", FOLDER)


class Libtorch(unittest.TestCase):
    def on_two_ranks(self, *command):
        """Returns what rank 0 printed."""
        variables = [ON_ONE_CORE | {"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
        results = run_ranks([str(word) for word in command], variables)
        self.assertEqual([each.returncode for each in results], [0, 0], "".join(r.stdout + r.stderr for r in results))
        return results[0].stdout

    def test_at_most_five_lines_change_and_the_manual_shows_them(self):
        single, parallel = ((EXAMPLE / name).read_text().splitlines() for name in ("single.cpp", "parallel.cpp"))
        self.assertEqual([line for line in single if "gradsync" in line], [])
        edits = [edit for edit in difflib.SequenceMatcher(None, single, parallel).get_opcodes() if edit[0] != "equal"]
        self.assertLessEqual(sum(max(i2 - i1, j2 - j1) for _, i1, i2, j1, j2 in edits), 5)
        manual = (ROOT / "docs/libtorch.md").read_text()
        changed = [line.strip() for *_, j1, j2 in edits for line in parallel[j1:j2]]
        self.assertEqual([line for line in changed if line not in manual], [])

    def test_the_example_ends_with_the_weights_of_ddp(self):
        project = shutil.copytree(EXAMPLE, FOLDER / "example", ignore=shutil.ignore_patterns("build", "*.pt"))
        commands = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/libtorch.md").read_text())[0]
        if not os.environ["CUDACXX"]:
            commands = commands.replace("-B build", "-B build -DCPU_ONLY=ON")
        losses = re.findall(r"epoch 3: loss (\S+)", shell(commands, project))
        self.assertEqual([float(loss) < 0.5 for loss in losses], [True, True], losses)
        shell("mv cnn.pt two.pt; build/parallel; mv cnn.pt one.pt; build/single; mv cnn.pt single.pt", project)

        checkpoints = [project / name for name in ("two.pt", "one.pt", "single.pt")]
        output = self.on_two_ranks(BUILD / "python/bin/python", HERE / "ddp_reference.py", *checkpoints)
        from_ddp, from_single = map(float, output.split())
        print(f"largest difference from DDP: {from_ddp}")
        self.assertLess(from_ddp, 1e-5)
        self.assertEqual(from_single, 0)

    def test_the_wrapper_on_two_ranks(self):
        shell(f"cmake -S '{HERE}' -B wrapper -DCMAKE_PREFIX_PATH=\"$TORCH\"; cmake --build wrapper", FOLDER)
        passed = re.search(r"PASSED  \] (\d+) tests", self.on_two_ranks(FOLDER / "wrapper/wrapper_test"))
        self.assertGreaterEqual(int(passed[1]), 30)
