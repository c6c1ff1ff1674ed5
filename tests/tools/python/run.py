"""Put the Python package together from its sources and a built module, and run a command with it on the path.

usage: run.py FOLDER MODULE [SIMULATED_MODULE] -- COMMAND...
"""

import os
import shutil
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[3] / "tools/python/gradsync"


def assemble(folder: Path, module: str) -> str:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(SOURCES, folder / "gradsync")
    shutil.copy(module, folder / "gradsync/_core.abi3.so")
    return str(folder.resolve())


if __name__ == "__main__":
    split = sys.argv.index("--")
    (folder, module, *simulated), command = sys.argv[1:split], sys.argv[split + 1 :]
    os.environ["PYTHONPATH"] = assemble(Path(folder, "real"), module)
    if simulated:
        os.environ["SIMULATED"] = assemble(Path(folder, "simulated"), simulated[0])
    # PyTorch takes several times as long to import without its bytecode.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # The tests share few cores, on which the threads of OpenMP and OpenBLAS would spin while they wait for each other.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.execvp(command[0], command)
