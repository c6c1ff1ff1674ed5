"""Starts local ranks as a launcher would, by giving each process its variables."""

import contextlib
import os
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

LOOPBACK = dict.fromkeys(
    ("GRADSYNC_SOCKET_IFNAME", "UCX_NET_DEVICES", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"
)


@contextlib.contextmanager
def master() -> Iterator[dict[str, str]]:
    """Gives MASTER_ADDR and a MASTER_PORT that a rank can listen on, but that the system will not give to others."""
    with socket.socket() as placeholder:
        placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        placeholder.bind(("127.0.0.1", 0))
        yield {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(placeholder.getsockname()[1])}


def run_ranks(command: Sequence[str], variables: Sequence[Mapping[str, str]]) -> list[subprocess.CompletedProcess[str]]:
    """Runs `command` once for each element of `variables`, all at the same time and with the same MASTER_PORT."""
    with master() as address, ThreadPoolExecutor(len(variables)) as threads:

        def run(own: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
            env = {**os.environ, **LOOPBACK, **address, **own}
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=200, check=False)

        return list(threads.map(run, variables))
