import re
import shutil
import socket
import sys
from pathlib import Path

from sources import ROOT, InstallTest, commands_under

PACKAGE = ROOT / "tools/python/gradsync"
# docs/building.md gives the licence of each.
BUNDLED = {"libfmt", "libhwy", "libnuma", "libspdlog", "libucm", "libucp", "libucs", "libuct"}
# The manylinux standard promises these on every machine.
SYSTEM = r"ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|z)\.so.*"

# Prints the libraries that gradsync has brought into the process, once the example has trained.
RANK = """
import os, pathlib, runpy, numpy.random

def mapped():
    return {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}

before = mapped()
runpy.run_path("train_numpy.py")
pathlib.Path("mapped-" + os.environ["RANK"]).write_text("\\n".join(mapped() - before))
"""


class Wheel(InstallTest):
    def test_a_repaired_one_trains_without_the_libraries_that_built_it(self):
        project = self.consumer("project")
        command = commands_under("A wheel for other machines", "building.md").strip()
        built = self.shell(f"{command} -Doptimization=0 -Dgpu_archs=90 -Dwerror=true", self.repository).strip()
        wheel = Path(shutil.move(self.repository / built, project))
        shutil.rmtree(self.repository)
        self.assertIn("-abi3-manylinux_", wheel.name)
        self.shell(f"{sys.executable} -m venv env && env/bin/pip install --no-compile {wheel} numpy", project)

        (package,) = project.glob("env/lib/*/site-packages/gradsync")
        sources = {path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py*") if path.suffix != ".pyc"}
        self.assertEqual({path for path in [*sources, "py.typed"] if not (package / path).exists()}, set())
        self.assertNotRegex(self.shell("readelf -d _core.abi3.so", package), "libtorch|libpython|libgradsync")
        self.assertEqual({path.name.split("-")[0] for path in (package / "lib").iterdir()}, BUNDLED)
        (licence,) = package.parent.glob("gradsync-*.dist-info/licenses/libucx.txt")
        self.assertIn("BSD", licence.read_text())

        (project / "rank.py").write_text(RANK)
        with socket.socket() as placeholder:
            # This keeps the port from others, and still lets rank 0 listen on it.
            placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            placeholder.bind(("127.0.0.1", 0))
            self.env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(placeholder.getsockname()[1])}
            self.env |= {"WORLD_SIZE": "2", "GRADSYNC_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo"}
            # The ranks appear to be on different hosts, so the gradients travel over UCX.
            rank = "RANK={0} GRADSYNC_HOST_ID={0} timeout 100 env/bin/python rank.py"
            output = self.shell(f"{rank.format(1)} & {rank.format(0)} && wait $!", project)
        self.assertEqual(output.count("y = 3.000 x -1.000"), 2)

        for number in range(2):
            mapped = [Path(line) for line in (project / f"mapped-{number}").read_text().splitlines()]
            self.assertIn(package / "_core.abi3.so", mapped)
            foreign = [path for path in mapped if package not in path.parents and "lib-dynload" not in path.parts]
            self.assertEqual([path for path in foreign if not re.fullmatch(SYSTEM, path.name)], [])
