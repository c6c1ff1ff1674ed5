"""The example of 2 stages and 2 replicas, against the same training in one process. PIPELINE is the program."""

import math
import os
import subprocess
import tempfile
import unittest
from pathlib import Path

WIDTHS = [4, 8, 8, 8, 1]
ROWS = 32


def times(a, b):
    return [[sum(x * y for x, y in zip(row, column, strict=True)) for column in zip(*b, strict=True)] for row in a]


def transposed(a):
    return list(zip(*a, strict=True))


def each(function, *matrices):
    return [list(map(function, *rows)) for rows in zip(*matrices, strict=True)]


def initial(layer):
    rows, columns = WIDTHS[layer : layer + 2]
    return [[math.sin((100 * layer + r * columns + c) ** 2) / 2 for c in range(columns)] for r in range(rows)]


def train():
    weights = [initial(layer) for layer in range(4)]
    for step in range(50):
        values = [[[math.sin((step * ROWS + row) * (c + 1)) for c in range(4)] for row in range(ROWS)]]
        for weight in weights:
            values.append(each(math.tanh, times(values[-1], weight)))
        gradient = [[(y[0] - (x[0] - x[1]) / 2) / ROWS] for x, y in zip(values[0], values[-1], strict=True)]
        for layer in reversed(range(4)):
            gradient = each(lambda g, y: g * (1 - y * y), gradient, values[layer + 1])
            change = times(transposed(values[layer]), gradient)
            gradient = times(gradient, transposed(weights[layer]))
            weights[layer] = each(lambda w, g: w - 0.3 * g, weights[layer], change)
    return weights


def flat(matrix):
    return [value for row in matrix for value in row]


class Pipeline(unittest.TestCase):
    def test_the_weights_match_a_single_process(self):
        # A file for each rank, since mpirun may cut one rank's line with another's.
        with tempfile.TemporaryDirectory() as folder:
            command = ["mpirun", "-n", "4", "--output-filename", folder, os.environ["PIPELINE"], "--weights"]
            result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
            self.assertEqual(result.returncode, 0, result.stderr)
            output = "".join(path.read_text() for path in Path(folder).rglob("stdout"))
        lines = [line for line in output.splitlines() if line.startswith("layer")]
        self.assertEqual([lines.count(line) for line in lines], [2] * 8, "the replicas differ")
        expected = train()
        for line in lines:
            _, layer, *values = line.split()
            final = flat(expected[int(layer)])
            self.assertLess(max(abs(float(a) - b) for a, b in zip(values, final, strict=True)), 1e-5)
            self.assertGreater(math.dist(final, flat(initial(int(layer)))), 0.1)
