"""Holds the sources to the layers of docs/architecture.md."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SUFFIXES = {".c", ".cpp", ".cu", ".cuh", ".h", ".hpp"}


def under(parent, names):
    return [f"{parent}/{name}".rstrip("/.") for name in names.split()]


# A file may include its own folder and those before it. "." stands for the loose files of the parent.
LAYERS = [
    "cuda_kernels",
    *under("comm", "include base device health bootstrap group nccl host init membership rpc"),
    *under("reducer", "include files buckets storage reduction step observe . elastic trace tuning autograd c_api"),
    "tools",
    *under("tools/cli", "common tuning html bench import inspect predict replay run tune ."),
    *under("tools", "examples gpu peers python"),
]
COMMANDS = under("tools/cli", "bench import inspect predict replay run tune")


def sources():
    for top in ("cuda_kernels", "comm", "reducer", "tools"):
        yield from (path.relative_to(ROOT) for path in sorted((ROOT / top).rglob("*")) if path.suffix in SUFFIXES)


def includes(path, brackets='""'):
    pattern = rf"^#\s*include {brackets[0]}([^\n]+?){brackets[1]}"
    return re.findall(pattern, (ROOT / path).read_text(), re.MULTILINE)


def layer_of(path):
    return next(str(folder) for folder in Path(path).parents if str(folder) in LAYERS)


def edges():
    """Each include of one of the project's files by its path from the root."""
    return [(path, header) for path in sources() for header in includes(path) if (ROOT / header).is_file()]


class Layers(unittest.TestCase):
    def test_includes_point_one_way(self):
        self.assertGreater(len(edges()), 500)
        order = LAYERS.index
        self.assertEqual([(str(a), b) for a, b in edges() if order(layer_of(b)) > order(layer_of(a))], [])

    def test_the_library_includes_by_the_path_from_the_root(self):
        library = [path for path in sources() if path.parts[0] != "tools"]
        self.assertEqual([(str(a), b) for a in library for b in includes(a) if not (ROOT / b).is_file()], [])

    def test_every_folder_has_a_place(self):
        for parent in ("comm", "reducer", "tools/cli"):
            folders = {str(path.relative_to(ROOT)) for path in (ROOT / parent).iterdir() if path.is_dir()}
            self.assertLessEqual(folders, set(LAYERS))

    def test_few_files_are_loose(self):
        for parent in ("comm", "reducer", "tools/cli"):
            self.assertLessEqual(sum(path.is_file() for path in (ROOT / parent).iterdir()), 8, parent)

    def test_backends_and_commands_are_independent(self):
        for siblings in (["comm/nccl", "comm/host"], COMMANDS):
            pairs = {(layer_of(a), layer_of(b)) for a, b in edges()}
            self.assertEqual([(a, b) for a, b in pairs if a != b and a in siblings and b in siblings], [])

    def test_the_reducer_knows_no_backend(self):
        backends = ("comm/nccl/", "comm/host/", "comm/bootstrap/", "comm/device/cuda/")
        self.assertEqual([(str(a), b) for a, b in edges() if a.parts[0] == "reducer" and b.startswith(backends)], [])

    def test_the_host_algorithms_know_no_mpi(self):
        algorithms = [path for path in sources() if layer_of(path) == "comm/host" and "mpi" not in path.parts]
        self.assertGreater(len(algorithms), 10)
        self.assertEqual([(str(a), b) for a in algorithms for b in includes(a) + includes(a, "<>") if "mpi" in b], [])

    def test_every_option_of_the_reducer_reaches_c_and_python(self):
        header = (ROOT / "reducer/include/gradsync/reducer.hpp").read_text()
        members = re.search(r"struct ReducerOptions \{\n(.*?)\n\};", header, re.DOTALL)[1]
        options = re.findall(r"^  [\w:<>]+ (\w+)(?: =|\{)", members, re.MULTILINE)
        self.assertGreaterEqual(len(options), 17)
        for path in ("reducer/c_api/reducer.cpp", "tools/python/binding/reducer.cpp"):
            code = (ROOT / path).read_text()
            self.assertEqual([name for name in options if not re.search(rf"\.{name}\b", code)], [], path)
