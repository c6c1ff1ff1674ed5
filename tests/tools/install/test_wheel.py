import shutil
import sys

from sources import ROOT, InstallTest

PACKAGE = ROOT / "tools/python/gradsync"


class Wheel(InstallTest):
    def test_one_built_from_a_git_url_works_in_a_fresh_environment(self):
        project = self.consumer("project")
        quick = "--config-settings=setup-args=-Doptimization=0 --config-settings=setup-args=-Dgpu_archs=90"
        self.shell(f"{sys.executable} -m venv env && env/bin/pip wheel {quick} git+{self.repository.as_uri()}", project)
        shutil.rmtree(self.repository)
        (wheel,) = project.glob("gradsync-*.whl")
        self.assertIn("-abi3-", wheel.name)
        self.shell(f"env/bin/pip install --no-compile {wheel} numpy", project)

        self.assertIn("y = 3.000 x -1.000", self.shell("mpirun -n 2 env/bin/python train_numpy.py", project))
        (package,) = project.glob("env/lib/*/site-packages/gradsync")
        sources = {path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py*") if path.suffix != ".pyc"}
        self.assertEqual({path for path in [*sources, "py.typed"] if not (package / path).exists()}, set())
        self.assertNotRegex(self.shell("readelf -d _core.abi3.so", package), "libtorch|libpython|libcudart|libgradsync")
