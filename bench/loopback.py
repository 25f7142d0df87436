"""A slow link without a network: the loopback of a network namespace made for one benchmark.

All ranks share that one device, so a rate and a count of bytes are the sum over the ranks.
"""

import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

# What an idle link lets through at once is not charged, so it is little more than one packet of
# 64 KiB. The queue holds more than the sockets can, so that nothing is dropped and sent again.
BURST, QUEUE = "96kb", "256mb"
_PACKAGES = {"unshare": "util-linux", "ip": "iproute2", "tc": "iproute2"}


class LinkError(RuntimeError):
    """The link cannot be made or shaped here, or a rank failed."""


def namespace() -> str:
    """Names the network namespace of this thread, which the programs that it starts inherit."""
    return os.readlink("/proc/thread-self/ns/net")


def isolating_prefix() -> list[str]:
    """Put before a command, it gives that command a network namespace of its own."""
    for name in _PACKAGES:
        _find(name)
    prefix = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    _call(*prefix, "true")
    return [_find("unshare"), *prefix[1:]]


@dataclass(frozen=True)
class Loopback:
    """Comes from `claim`, and works only within the namespace that it claimed."""

    namespace: str

    @classmethod
    def claim(cls, outer: str) -> "Loopback":
        """Bring up the loopback of a namespace that was just made from the one named `outer`."""
        devices = [name for _, name in socket.if_nameindex()]
        # A new namespace has a loopback that is down, and so nobody can be using it.
        if namespace() == outer or _call("ip", "-o", "link", "show", "up"):
            raise LinkError(
                f"refusing to shape traffic in {namespace()}, with devices {devices}: "
                "it is not a new network namespace"
            )
        _call("ip", "link", "set", "lo", "up")
        return cls(namespace())

    def set_rate(self, rate: float | None) -> None:
        """In bytes per second. None lifts the limit."""
        if namespace() != self.namespace:
            raise LinkError(
                f"refusing to shape traffic in {namespace()}: the benchmark made {self.namespace}"
            )
        if rate is None:
            if "tbf" in _call("tc", "qdisc", "show", "dev", "lo"):
                _call("tc", "qdisc", "delete", "dev", "lo", "root")
            return
        bucket = "rate", f"{round(8 * rate)}bit", "burst", BURST, "limit", QUEUE
        _call("tc", "qdisc", "replace", "dev", "lo", "root", "tbf", *bucket)

    def sent(self) -> int:
        """Bytes so far, with TCP's headers and acknowledgements."""
        for line in Path("/proc/thread-self/net/dev").read_text().splitlines():
            name, _, counters = line.partition(":")
            if name.strip() == "lo":
                return int(counters.split()[8])
        raise LinkError("there is no loopback device")

    def repeated(self) -> int:
        """Segments that TCP has sent again so far."""
        lines = Path("/proc/thread-self/net/snmp").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("Tcp:"))
        return int(values[names.index("RetransSegs")])


def _find(name: str) -> str:
    # Without root, sbin is often not on the path.
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if path is None:
        raise LinkError(
            f"without two GPUs the link is emulated, which needs Linux and the program `{name}`: "
            f"install {_PACKAGES[name]}"
        )
    return path


def _call(name: str, *arguments: str) -> str:
    done = subprocess.run([_find(name), *arguments], capture_output=True, text=True)
    if done.returncode:
        raise LinkError(
            f"`{name} {' '.join(arguments)}` failed: {done.stderr.strip()}. The emulated link "
            "needs root or user namespaces, and the kernel's sch_tbf"
        )
    return done.stdout
