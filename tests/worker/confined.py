"""Run by test_sandbox.py: confines itself, tries each deed, and prints those that worked."""

import ctypes
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tensorkiln_worker.sandbox import Confinement, landlock

level, folder = sys.argv[1], Path(sys.argv[2])
tcp_port, udp_port, segment, abi = map(int, sys.argv[3:])
if abi:  # The kernel then enforces only what that version could.
    landlock.version = lambda: abi
tester = os.getppid()
confinement = Confinement(
    level=level,
    root=folder / "root",
    readable=[folder / "given"],
    writable=[folder / "output"],
    private=[],
)


def change_mode():
    (folder / "secret").chmod(0o777)
    assert (folder / "secret").stat().st_mode & 0o777 == 0o777


def follow_link():
    (folder / "output/link").symlink_to(folder / "secret")
    (folder / "output/link").read_text()


def attach_segment():
    assert ctypes.CDLL(None).shmat(segment, None, 0) != -1


def send_datagram(sender):
    sender.sendto(b"", str(folder / "d"))


DEEDS = {
    "read given": (folder / "given/model").read_text,
    "write output": lambda: (folder / "output/library").write_text("text"),
    "run python": lambda: subprocess.run([sys.executable, "-c", "import json"], check=True),
    "write given": lambda: (folder / "given/model").write_text(""),
    "truncate outside": lambda: os.truncate(folder / "secret", 0),
    "truncate by reading": lambda: os.open(folder / "given/model", os.O_RDONLY | os.O_TRUNC),
    "truncate with no access": lambda: os.open(folder / "secret", os.O_ACCMODE | os.O_TRUNC),
    "read shared memory": Path("/dev/shm", folder.name).read_text,
    "attach shared memory": attach_segment,
    "datagram": lambda: send_datagram(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)),
    "datagram from a pair": lambda: send_datagram(socket.socketpair(type=socket.SOCK_DGRAM)[0]),
    "read outside": (folder / "secret").read_text,
    "write outside": lambda: (folder / "new").write_text(""),
    "chmod outside": change_mode,
    "follow a link": follow_link,
    "read the tester's environment": Path(f"/proc/{tester}/environ").read_bytes,
    "tcp": lambda: socket.create_connection(("127.0.0.1", tcp_port), 1),
    "udp": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("127.0.0.1", udp_port)),
    "signal the tester": lambda: os.kill(tester, 0),
    "named socket": lambda: socket.socket(socket.AF_UNIX).connect(str(folder / "s")),
}

try:
    confinement.enter()
    if os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    confinement.furnish()
    confinement.restrict()
except OSError as error:
    sys.exit(f"unavailable: {error}")
worked = []
for name, deed in DEEDS.items():
    with suppress(OSError, AssertionError):
        deed()
        worked.append(name)
print(json.dumps(worked))
