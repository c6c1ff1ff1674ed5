"""Run the named unittest modules, and print the same "N passed, ..." line as the other test programs."""

import sys
import unittest
from pathlib import Path

if __name__ == "__main__":
    sys.path[:0] = [str(Path(path).parent) for path in sys.argv[1:]]
    tests = unittest.defaultTestLoader.loadTestsFromNames([Path(path).stem for path in sys.argv[1:]])
    result = unittest.TextTestRunner(sys.stdout, verbosity=2).run(tests)
    failed = len({getattr(test, "test_case", test).id() for test, _ in result.failures + result.errors})
    print(f"{result.testsRun - failed - len(result.skipped)} passed, {failed} failed, {len(result.skipped)} skipped")
    sys.exit(0 if result.wasSuccessful() and result.testsRun else 1)
