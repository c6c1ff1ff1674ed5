"""The library must load beside the oldest NCCL that it supports, whichever headers it was built with."""

import os
import subprocess
import unittest

# The functions of NCCL 2.18.1 that gradsync may link against.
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


class NcclSymbols(unittest.TestCase):
    def test_only_the_oldest_releases_functions_are_required(self):
        listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", os.environ["LIBRARY"]], text=True)
        symbols = [line.split() for line in listing.splitlines()]
        required = {name for kind, name in symbols if kind == "U" and name.startswith("nccl")}
        self.assertIn("ncclAllReduce", required)
        self.assertEqual(required - OLDEST, set())
