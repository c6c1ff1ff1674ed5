"""What we build must load without CUDA or NCCL, and then choose the right NCCL. Small libraries stand in for it."""

import os
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ["BUILD"])
# The functions of NCCL 2.18.1 that gradsync may require.
OLDEST = {
    "ncclAllGather",
    "ncclAllReduce",
    "ncclBroadcast",
    "ncclCommAbort",
    "ncclCommCount",
    "ncclCommCuDevice",
    "ncclCommDestroy",
    "ncclCommFinalize",
    "ncclCommGetAsyncError",
    "ncclCommInitRankConfig",
    "ncclCommSplit",
    "ncclCommUserRank",
    "ncclGetErrorString",
    "ncclGetLastError",
    "ncclGetUniqueId",
    "ncclGetVersion",
    "ncclGroupEnd",
    "ncclGroupStart",
    "ncclRecv",
    "ncclReduce",
    "ncclReduceScatter",
    "ncclSend",
}


def output(*command, **variables):
    env = {name: value for name, value in os.environ.items() if name != "LD_LIBRARY_PATH"} | variables
    return subprocess.check_output(command, text=True, env=env)


class NcclLoading(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.group = ["group", self.folder]
        self.borrow = ["borrow", "-"]

    def nccl(self, name, version=21801, file="libnccl.so.2", without=()):
        """Make an NCCL whose calls all fail, with its name as the error, and return its path."""
        path = self.folder / name / file
        path.parent.mkdir()
        code = f"int ncclGetVersion(int* version) {{ *version = {version}; return 0; }}\n"
        code += f'const char* ncclGetErrorString(int status) {{ return "answered by {name}"; }}\n'
        for function in OLDEST - {"ncclGetVersion", "ncclGetErrorString", *without}:
            code += f"int {function}(void) {{ return 1; }}\n"
        source = path.with_name("nccl.c")
        source.write_text(code)
        output(
            "cc", "-fPIC", *(["-c"] if file.endswith(".o") else ["-shared", f"-Wl,-soname,{file}"]), source, "-o", path
        )
        return path

    def probe(self, *link, libraries=(f"-L{BUILD}", "-lgradsync", f"-Wl,-rpath,{BUILD}")):
        includes = [f"-I{folder}" for folder in (BUILD / "comm/include", ROOT / "reducer/include")]
        program = self.folder / "probe"
        output("cc", *includes, Path(__file__).with_name("loading_probe.c"), *link, *libraries, "-ldl", "-o", program)
        return program

    def test_nothing_needs_nvidias_libraries_or_names_their_folders(self):
        for file in ("libgradsync.so", "tools/gradsync", "tools/python/_core.abi3.so"):
            with self.subTest(file):
                dynamic = output("readelf", "--dynamic", BUILD / file)
                self.assertIn("libc.so", dynamic)
                self.assertNotRegex(dynamic, r"NEEDED.*lib(nccl|cuda)")
                self.assertNotIn(os.path.dirname(os.environ["NCCL_LIBRARY"]), dynamic)
                self.assertNotRegex(output("nm", "--dynamic", BUILD / file), r" [^w] (nccl|cuda|__cuda|cu[A-Z])")

    def test_nccl_is_loaded_at_first_use_from_the_loaders_path(self):
        nccl, probe = self.nccl("path"), self.probe()
        self.assertNotIn("libnccl", output(probe, "maps", "-", LD_LIBRARY_PATH=nccl.parent))
        after = output(probe, *self.group, "maps", "-", LD_LIBRARY_PATH=nccl.parent)
        self.assertRegex(after, "no GPU can be used|no CUDA device 9999")
        self.assertIn(str(nccl), after)

    def test_the_builds_nccl_is_the_last_resort(self):
        (self.folder / "libnccl.so.2").write_text("not a library")
        maps = output(self.probe(), *self.group, "maps", "-", LD_LIBRARY_PATH=self.folder)
        self.assertIn(os.path.realpath(os.environ["NCCL_LIBRARY"]), maps)

    def test_an_nccl_that_the_process_has_wins(self):
        other = self.nccl("path").parent
        for name, file in (("wheel", "libnccl.so.2"), ("renamed", "libnccl-1234.so.2")):
            with self.subTest(name):
                nccl = self.nccl(name, version=21701, file=file)
                said = output(self.probe(), "local", nccl, *self.group, LD_LIBRARY_PATH=other)
                self.assertIn(f"needs NCCL 2.18.1 or later, but this process has loaded 2.17.1 from {nccl}", said)

    def test_a_missing_nccl_is_explained_and_looked_for_again(self):
        library = Path(shutil.copy(BUILD / "libgradsync.so", self.folder / os.readlink(BUILD / "libgradsync.so")))
        library.write_bytes(library.read_bytes().replace(b"libnccl.so.2", b"libnone.so.2"))
        probe = self.probe(libraries=[library, f"-Wl,-rpath,{self.folder}"])
        first, second = output(probe, *self.group, "local", self.nccl("late"), *self.borrow).splitlines()
        self.assertIn("make_nccl_group: NCCL was not found", first)
        self.assertIn("LD_LIBRARY_PATH", first)
        self.assertIn("answered by late", second)

    def test_an_incomplete_nccl_is_not_completed_from_another(self):
        probe = self.probe(self.nccl("static", file="nccl.o", without=["ncclSend"]))
        self.assertIn("lacks ncclSend", output(probe, *self.group, LD_LIBRARY_PATH=self.nccl("path").parent))

    def test_a_communicator_goes_to_the_callers_nccl(self):
        other, shared = self.nccl("path").parent, self.nccl("shared")
        self.assertIn("answered by shared", output(self.probe(), "local", shared, *self.borrow, LD_LIBRARY_PATH=other))
        probe = self.probe("-Wl,--no-as-needed", shared)
        self.assertIn("answered by shared", output(probe, *self.borrow, LD_LIBRARY_PATH=shared.parent))
        probe = self.probe(self.nccl("static", file="nccl.o"))
        self.assertIn("answered by static", output(probe, *self.borrow, LD_LIBRARY_PATH=other))

    def test_a_communicator_never_goes_to_an_nccl_that_may_not_have_made_it(self):
        probe, ours, theirs = self.probe(), self.nccl("ours"), self.nccl("theirs")
        for before, reason in (
            ([], "is not visible in this process"),
            (self.group, "gradsync itself has loaded"),
            ([*self.group, "local", theirs], f"two copies of NCCL, {ours} and {theirs}"),
        ):
            with self.subTest(reason):
                self.assertIn(reason, output(probe, *before, *self.borrow, LD_LIBRARY_PATH=ours.parent))

    def test_a_framework_that_loads_later_shares_our_nccl(self):
        probe, nccl, framework = self.probe(), self.nccl("path"), self.folder / "libframework.so"
        output("cc", "-shared", "-x", "c", "/dev/null", "-x", "none", "-Wl,--no-as-needed", nccl, "-o", framework)
        said = output(probe, *self.group, "local", framework, *self.borrow, LD_LIBRARY_PATH=nccl.parent)
        self.assertIn("answered by path", said)

    def test_the_static_library_links_with_its_cuda_runtime(self):
        flags = output("pkg-config", "--static", "--libs", BUILD / "meson-private/gradsync.pc").split()
        probe = self.probe(libraries=[BUILD / "libgradsync.a", *(flag for flag in flags if flag != "-lgradsync")])
        self.assertNotRegex(output("readelf", "--dynamic", probe), "libgradsync|libcuda|libnccl")
        nccl = self.nccl("path")
        self.assertRegex(output(probe, *self.group, LD_LIBRARY_PATH=nccl.parent), "no GPU can be used|no CUDA device")
