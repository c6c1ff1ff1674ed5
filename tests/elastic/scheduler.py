"""Plays a cluster's scheduler for one elastic job, whose store is a directory."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

# The scheduler of a job in network namespaces must itself run under this command. They all vanish with it.
APART = ["unshare", "--map-root-user", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def events_in(text: str) -> list[dict[str, Any]]:
    """A process that is killed as it writes may leave the start of a line, which the next event then continues."""
    return [json.loads(line[line.rindex("{") :]) for line in text.split("\n") if line.endswith("}")]


def ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


def make_hosts(count: int) -> None:
    """Make a network namespace for each rank, and join them by a bridge."""
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    ip("link add switch up type bridge")
    for host in range(count):
        ip(f"netns add host{host}")
        ip(f"link add port{host} up master switch type veth peer name wire netns host{host}")
        ip(f"-netns host{host} address add 10.0.0.{host + 1}/24 dev wire")
        ip(f"-netns host{host} link set wire up")
    # Linux can take a second to mark a new link as running, and UCX ignores it until then.
    for host in range(count):
        while b" UP " not in subprocess.check_output(["ip", "-netns", f"host{host}", "-brief", "link", "show", "wire"]):
            time.sleep(0.05)


class Scheduler:
    """Starts each process again that fails. A process that is stopped or cut off comes back after `outage_s`."""

    def __init__(self, command: list[str], ranks: int, folder: Path, in_namespaces: bool, outage_s: float) -> None:
        self._command, self._ranks, self._folder = command, ranks, folder
        self._in_namespaces, self._outage_s = in_namespaces, outage_s
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._outages: dict[int, tuple[float, str]] = {}

    def run(self, limit_s: float) -> bool:
        """Return whether all processes have succeeded in time."""
        deadline, unread = time.monotonic() + limit_s, ""
        if self._in_namespaces:
            make_hosts(self._ranks)
        with open(self._folder / "events", "a+") as events:
            try:
                for slot in range(self._ranks):
                    self._start(slot)
                while self._running and time.monotonic() < deadline:
                    time.sleep(0.01)
                    whole, _, unread = (unread + events.read()).rpartition("\n")
                    for event in events_in(whole):
                        self._follow(event)
                    if not self._tend():
                        return False
                return not self._running
            finally:
                for process in self._running.values():
                    process.kill()
                    process.wait()

    def _start(self, slot: int) -> None:
        env = os.environ | {"RANK": str(slot), "LOCAL_RANK": str(slot), "WORLD_SIZE": str(self._ranks)}
        env["GRADSYNC_STORE"] = str(self._folder / "store")
        if "NCCL_HOSTID" in env:
            env["NCCL_HOSTID"] += f"-{slot}"  # NCCL lets ranks share a GPU only if their host ids differ
        prefix = []
        if self._in_namespaces:
            env |= {"GRADSYNC_HOST_ID": str(slot), "GRADSYNC_SOCKET_IFNAME": "wire", "UCX_NET_DEVICES": "wire"}
            prefix = ["ip", "netns", "exec", f"host{slot}"]
        with open(self._folder / "log", "ab") as log:
            self._running[slot] = subprocess.Popen([*prefix, *self._command], env=env, stdout=log, stderr=log)

    def _follow(self, event: dict[str, Any]) -> None:
        if (fault := event.get("fault")) == "cut off":
            ip(f"link set port{event['slot']} nomaster")
        if fault in ("cut off", "stopped"):
            self._outages[event["slot"]] = time.monotonic() + self._outage_s, fault

    def _tend(self) -> bool:
        """Return false if a process has crashed, or has found the job stopped."""
        for slot, process in list(self._running.items()):
            status = process.poll()
            if slot in self._outages and (status is not None or time.monotonic() > self._outages[slot][0]):
                if self._outages.pop(slot)[1] == "cut off":
                    ip(f"link set port{slot} master switch")
                process.send_signal(signal.SIGCONT)
            if status == 0:
                del self._running[slot]
            elif status is not None:
                # UCX 1.13 may abort when a connection is lost as it is being made. To the job that is one more loss.
                is_ucx_abort = status == -signal.SIGABRT and b"got REP message" in (self._folder / "log").read_bytes()
                has_stopped = "has stopped" in (self._folder / "events").read_text()
                if has_stopped or not (status in (1, -signal.SIGKILL) or is_ucx_abort):
                    print(f"a process has ended with the status {status}", file=(self._folder / "log").open("a"))
                    return False
                self._start(slot)
        return True
