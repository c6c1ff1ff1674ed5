"""What the tests of the command share. GRADSYNC is the program."""

import contextlib
import json
import os
import random
import socket
import subprocess
import tempfile
import time
import unittest
from pathlib import Path

PROGRAM = os.environ["GRADSYNC"]
TRACES = Path(__file__).resolve().parents[3] / "tools" / "traces"


def gradsync(*arguments, env=None, **options):
    command = [PROGRAM, *map(str, arguments)]
    env = os.environ | (env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False, **options)


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            raise AssertionError("the condition did not come true in 30 s")
        time.sleep(0.01)


def free_port_pair():
    """Returns a free port whose successor is free too. Both are below those that Linux hands out by itself."""
    for port in random.sample(range(10000, 29000, 2), 100):
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port)),
            socket.create_server(("127.0.0.1", port + 1)),
        ):
            return port
    raise AssertionError("no port is free")


class CommandTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def trace(self, passes=({"step": 0, "ready": [[1, 10], [0, 20]]},), names=("w", "b"), **header):
        parameters = [{"name": name, "shape": [1000], "dtype": "f32"} for name in names]
        lines = [{"format": "gradsync-trace", "version": 1, "parameters": parameters} | header, *passes]
        path = self.folder / "trace.jsonl"
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return path

    def replay(self, *arguments, **options):
        result = gradsync("replay", *arguments, "--json", **options)
        self.assertEqual(result.returncode, 0, result.stderr)
        report = json.loads(result.stdout)
        self.assertEqual(report["wrong"], 0)
        return report

    def assert_rejected(self, result, *words):
        self.assertEqual((result.returncode, result.stdout), (2, ""), result.stderr)
        for word in words:
            self.assertIn(word, result.stderr)
