import json
import re
import shutil

from sources import QUICK, InstallTest, commands_under


class Install(InstallTest):
    def test_an_archive_installs_and_serves_pkg_config_and_cmake_after_a_move(self):
        self.shell(
            "meson setup build -Dcuda=disabled && meson dist -C build --no-tests --formats gztar", self.repository
        )
        (archive,) = self.repository.glob("build/meson-dist/gradsync-*.tar.gz")
        shutil.unpack_archive(archive, self.folder / "archive")
        shutil.rmtree(self.repository)
        (sources,) = (self.folder / "archive").iterdir()

        prefix = self.folder / "prefix"
        self.env["PREFIX"] = str(prefix)
        options = " ".join(["-Dcuda=disabled", "-Dwerror=true", *QUICK])
        self.shell(
            commands_under("Installing", "building.md").replace("meson setup", f"meson setup {options}"), sources
        )
        shutil.rmtree(sources)

        with self.subTest("pkg-config"):
            self.assertIn(
                "y = 3.000 x -1.000", self.shell(commands_under("pkg-config", "building.md"), self.consumer("a"))
            )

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
            output = self.shell(
                commands_under("CMake", "building.md") + "mpirun -n 2 build/flat_trainer", self.consumer("b")
            )
            self.assertIn("y = 3.000 x -1.000", output)
            self.assertIn("last weight 1.5000", output)

        with self.subTest("the command"):
            replay = "bin/gradsync replay share/gradsync/traces/densenet121.jsonl --compute none --json"
            self.assertEqual(json.loads(self.shell(replay, prefix))["wrong"], 0)
            self.assertIn("Apache License", (prefix / "share/doc/gradsync/LICENSE").read_text())
