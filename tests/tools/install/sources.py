"""The base of the installation tests, which copies the sources into a new git repository outside the checkout."""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
# These builds only test installation, so they use the options that compile fastest.
QUICK = ["-Doptimization=0", "-Dunity=on", "-Dunity_size=32"]


def commands_under(heading: str, page: str) -> str:
    """Return the first shell sample below a heading of the manual."""
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[0]


class InstallTest(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.env = {name: value for name, value in os.environ.items() if name not in ("LD_LIBRARY_PATH", "PYTHONPATH")}
        self.repository = self.folder / "repository"
        ignored = shutil.ignore_patterns("build", "build-*", "dist", ".git", ".*_cache", "__pycache__")
        shutil.copytree(ROOT, self.repository, ignore=ignored)
        self.shell(
            "git init -qb main && git add . && git -c user.name=test -c user.email=test@localhost commit -qm all",
            self.repository,
        )

    def shell(self, script: str, folder: Path) -> str:
        result = subprocess.run(
            ["bash", "-euc", script], cwd=folder, env=self.env, capture_output=True, text=True, check=False
        )
        self.assertEqual(result.returncode, 0, f"{script}\n{result.stdout[-4000:]}{result.stderr[-4000:]}")
        return result.stdout

    def consumer(self, name: str) -> Path:
        """Create a folder that holds a user's project, and return its path."""
        folder = Path(shutil.copytree(ROOT / "tests/tools/install/consumer", self.folder / name))
        for example in ("train.cpp", "flat_trainer.c", "train_numpy.py"):
            shutil.copy(ROOT / "tools/examples" / example, folder)
        return folder
