import json
import re
import shutil
import subprocess

from sources import QUICK, ROOT, InstallTest, commands_under


class Install(InstallTest):
    def test_an_archive_installs_and_serves_pkg_config_and_cmake_after_a_move(self):
        self.shell(
            "meson setup build -Dcuda=disabled && meson dist -C build --no-tests --formats gztar", self.repository
        )
        (archive,) = self.repository.glob("build/meson-dist/gradsync-*.tar.gz")
        archive = archive.rename(self.folder / archive.name)
        shutil.unpack_archive(archive, self.folder / "archive")
        shutil.rmtree(self.repository)
        # CMake will fetch the sources to this same place, so ccache spares it from compiling them again.
        fetching = self.consumer("fetching")
        sources = fetching / "build/_deps/gradsync-src"
        sources.parent.mkdir(parents=True)
        next((self.folder / "archive").iterdir()).rename(sources)

        prefix = self.folder / "prefix"
        self.env["PREFIX"] = str(prefix)
        options = " ".join(["-Dcuda=disabled", "-Dwerror=true", *QUICK])
        self.shell(
            commands_under("Installing", "building.md").replace("meson setup", f"meson setup {options}"), sources
        )
        shutil.rmtree(fetching / "build")

        with self.subTest("pkg-config"):
            self.assertIn(
                "y = 3.000 x -1.000", self.shell(commands_under("pkg-config", "building.md"), self.consumer("a"))
            )

        with self.subTest("pkg-config, static"):
            project = self.consumer("static")
            self.assertIn("y = 3.000 x -1.000", self.shell(commands_under("Static linking", "building.md"), project))
            self.assertNotIn("libgradsync", self.shell("readelf -d train", project))

        with self.subTest("another MPI"):
            self.check_that_only_its_own_mpi_compiles(prefix / "include")

        with self.subTest("exports"):
            library = prefix / "lib/libgradsync.so"
            self.assertRegex(self.shell(f"readelf -d {library}", prefix), r"soname: \[libgradsync\.so\.\d+\]")
            names = self.shell(f"nm -DC --defined-only --format=just-symbols {library}", prefix).splitlines()
            public = r"((typeinfo|typeinfo name|vtable) for )?gradsync(_\w+|::(?!detail).*)"
            self.assertEqual([name for name in names if not re.fullmatch(public, name)], [])
            headers = "".join(path.read_text() for path in prefix.glob("include/gradsync/*.h"))
            declared = set(re.findall(r"GRADSYNC_API [^(;]*?\b(gradsync_\w+)\(", headers))
            self.assertEqual({name for name in names if name.startswith("gradsync_")}, declared)

        prefix = prefix.rename(self.folder / "moved")
        self.env["PREFIX"] = str(prefix)
        with self.subTest("CMake"):
            project = self.consumer("b")
            # FindMPI would follow this to another MPI than the library's.
            commands = commands_under("CMake", "building.md").replace(
                "-B build", "-B build -DMPI_EXECUTABLE_SUFFIX=.mpich"
            )
            output = self.shell(commands + "mpirun -n 2 build/flat_trainer", project)
            self.assertIn("y = 3.000 x -1.000", output)
            self.assertIn("last weight 1.5000", output)
            self.assertIn("last weight 1.5000", self.shell("mpirun -n 2 build/flat_trainer_static", project))
            self.assertNotRegex(self.shell("readelf -d build/flat_trainer_static", project), "libgradsync|libmpich")

        with self.subTest("the command"):
            replay = "bin/gradsync replay share/gradsync/traces/densenet121.jsonl --compute none --json"
            self.assertEqual(json.loads(self.shell(replay, prefix))["wrong"], 0)
            self.assertIn("Apache License", (prefix / "share/doc/gradsync/LICENSE").read_text())

        with self.subTest("CMake fetches it"):
            shutil.rmtree(prefix)
            shutil.copy(ROOT / "tests/tools/install/fetching/CMakeLists.txt", fetching)
            self.env["URL"] = archive.as_uri()
            commands = commands_under("CMake, without installing", "building.md")
            commands = commands.replace("-Dcuda=disabled", options.replace(" ", ";"))
            self.assertIn("y = 3.000 x -1.000", self.shell(commands, fetching))

    def check_that_only_its_own_mpi_compiles(self, include):
        # These headers say that the library was built with MPICH.
        for_mpich = shutil.copytree(include, self.folder / "include-mpich")
        config = for_mpich / "gradsync/config.h"
        config.write_text(config.read_text().replace("OPEN_MPI 1", "OPEN_MPI 0").replace("MPICH 0", "MPICH 1"))
        for headers, own, name in ((include, "ompi-c", "Open MPI"), (for_mpich, "mpich", "MPICH")):
            for module in ("ompi-c", "mpich"):
                flags = self.shell(f"pkg-config --cflags {module}", self.folder).split()
                for language, header in (("c", "gradsync_mpi.h"), ("c++", "mpi.hpp")):
                    command = ["cc", "-E", "-x", language, f"-I{headers}", *flags, headers / "gradsync" / header]
                    result = subprocess.run(command, capture_output=True, text=True, check=False)
                    self.assertEqual(result.returncode == 0, module == own, result.stderr)
                    self.assertEqual(f"This gradsync was built with {name}" in result.stderr, module != own)
