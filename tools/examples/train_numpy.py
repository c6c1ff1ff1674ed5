"""The Reducer from Python, with no framework: ranks fit y = 3x - 1 together. Run it under any launcher."""

import gradsync
import numpy as np

with gradsync.init() as group, gradsync.Reducer(group, [gradsync.Parameter("line", (2,))]) as reducer:
    gradient = np.from_dlpack(reducer.gradient(0))  # the Reducer's own memory
    line = np.zeros(2, np.float32)
    for x in np.random.default_rng(group.rank).normal(size=300):
        reducer.begin()
        gradient[:] = (line @ (x, 1) - (3 * x - 1)) * np.array((x, 1))
        reducer.mark_ready(0)
        reducer.finish()
        line -= 0.1 * gradient

print(f"y = {line[0]:.3f} x {line[1]:+.3f}")
assert np.allclose(line, (3, -1), atol=1e-3)
