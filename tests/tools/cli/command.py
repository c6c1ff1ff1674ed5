"""What the tests of the command share. GRADSYNC is the program."""

import json
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

PROGRAM = os.environ["GRADSYNC"]
TRACES = Path(__file__).resolve().parents[3] / "tools" / "traces"


def gradsync(*arguments, env=None, **options):
    command = [PROGRAM, *map(str, arguments)]
    env = os.environ | (env or {})
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False, **options)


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
