"""Runs an unmodified PyTorch script on gradsync: `torchrun ... -m gradsync.torch train.py ARGS`."""

import argparse
import os
import runpy
import subprocess
import sys
from typing import Any

from .._launch import launch_if_complete
from ._install import install


def _export_ranks() -> None:
    """Under mpirun or srun, sets the variables that a script for torchrun reads."""
    launched = launch_if_complete()
    if launched.launcher not in ("mpi", "another mpi", "slurm"):
        return
    os.environ.update(RANK=str(launched.rank), WORLD_SIZE=str(launched.size))
    for name, value in (("LOCAL_RANK", launched.local_rank), ("LOCAL_WORLD_SIZE", launched.local_size)):
        if value is not None:
            os.environ[name] = str(value)
    if launched.local_size == launched.size:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")


def _follow_relaunches(program: list[str]) -> None:
    """A script may start its other ranks by running itself again, as Lightning does. They must be on gradsync too."""
    start = subprocess.Popen.__init__

    def start_on_gradsync(self: Any, args: Any, *more: Any, **options: Any) -> None:
        if isinstance(args, list) and args[: 1 + len(program)] == [sys.executable, *program]:
            args = [sys.executable, "-m", "gradsync.torch", *args[1:]]
        start(self, args, *more, **options)

    subprocess.Popen.__init__ = start_on_gradsync  # type: ignore[method-assign]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gradsync.torch", description=__doc__)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module's name")
    parser.add_argument("script")
    # Everything after the script's name is the script's, even `--` or `--help`.
    own = 2 + (sys.argv[1:2] == ["-m"])
    given, arguments = parser.parse_args(sys.argv[1:own]), sys.argv[own:]
    if not given.is_module and not os.path.exists(given.script):
        parser.error(f"there is no script {given.script!r}")
    _export_ranks()
    install()
    sys.argv = [given.script, *arguments]
    if given.is_module:
        _follow_relaunches(["-m", given.script])
        runpy.run_module(given.script, run_name="__main__", alter_sys=True)
    else:
        _follow_relaunches([path := os.path.abspath(given.script)])
        sys.path[0] = os.path.dirname(os.path.realpath(path))
        runpy.run_path(path, run_name="__main__")


if __name__ == "__main__":
    main()
