"""`python keeper.py COMMAND...` runs a command, and lets nothing that it started outlive it.

It kills them all when the command ends, or when its own standard input closes. The system closes
that pipe however the process at its other end dies, SIGKILL included.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def children() -> list[int]:
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended meanwhile
            # The parent's id is the second field after the name, which may hold anything.
            fields = (path / "stat").read_bytes().rpartition(b")")[2].split()
            if fields[1:2] == [b"%d" % os.getpid()]:
                found.append(int(path.name))
    return found


def main(command: list[str]) -> int:
    # Orphans become our children, even those in a session of their own, as torchrun's ranks are.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    try:
        while process.poll() is None and not select.select([sys.stdin], [], [], 0.05)[0]:
            pass
    finally:
        while alive := children():
            for pid in alive:
                os.kill(pid, signal.SIGKILL)
            os.wait()
    code = -signal.SIGKILL if process.returncode is None else process.returncode
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
