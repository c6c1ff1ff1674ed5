from sources import QUICK, InstallTest


class Subproject(InstallTest):
    def test_a_cpp17_project_builds_it_from_a_git_url_without_rpc_or_ucx(self):
        project = self.consumer("project")
        (project / "subprojects").mkdir()
        wrap = (
            f"[wrap-git]\nurl = {self.repository.as_uri()}\nrevision = main\n\n[provide]\ndependency_names = gradsync\n"
        )
        (project / "subprojects/gradsync.wrap").write_text(wrap)
        options = " ".join(["-Dgradsync:cuda=disabled", "-Dgradsync:rpc=disabled", "-Dgradsync:ucx=disabled", *QUICK])
        self.shell(f"meson setup build --force-fallback-for gradsync {options}", project)
        self.assertIn("y = 3.000 x -1.000", self.shell("meson compile -C build && mpirun -n 2 build/train", project))
        symbols = self.shell("nm -DC --defined-only build/subprojects/gradsync/libgradsync.so", project)
        self.assertIn("gradsync::Reducer::begin", symbols)
        self.assertNotRegex(symbols, "gradsync::(rpc|autograd)::")
