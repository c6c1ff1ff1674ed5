"""Checks protocol.pml exhaustively with Spin."""

import subprocess
import tempfile
import unittest
from pathlib import Path

MODEL = Path(__file__).resolve().with_name("protocol.pml")


def search(shrinks, flaw=0):
    script = f"""spin -DSHRINK={int(shrinks)} -DFLAW={flaw} -a "$0"
        cc -O{0 if flaw else 2} -w -DSAFETY -DNOREDUCE -o pan pan.c
        ./pan -E -n"""
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.check_output(["sh", "-ec", script, MODEL], cwd=folder, text=True)


class Protocol(unittest.TestCase):
    def test_no_order_of_events_breaks_it(self):
        for shrinks in (False, True):
            with self.subTest(shrinks=shrinks):
                found = search(shrinks)
                self.assertIn("errors: 0", found)
                self.assertNotRegex(found, "not completed|depth too small")

    def test_each_safeguard_is_needed(self):
        flaws = ["a later proposal overwrites the first", "a rank stays a step behind", "half an update is kept"]
        for number, flaw in enumerate(flaws, 1):
            with self.subTest(flaw):
                self.assertIn("assertion violated", search(True, number))
