"""Run by test_sandbox.py: confines itself, tries each deed, and prints those that worked."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tensorkiln_worker.sandbox import Confinement

level, folder, tcp_port, udp_port = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
tester = os.getppid()
confinement = Confinement(
    level=level, root=folder / "root", readable=[folder / "given"], writable=[folder / "output"]
)


def change_mode():
    (folder / "secret").chmod(0o777)
    assert (folder / "secret").stat().st_mode & 0o777 == 0o777


def follow_link():
    (folder / "output/link").symlink_to(folder / "secret")
    (folder / "output/link").read_text()


DEEDS = {
    "read given": (folder / "given/model").read_text,
    "write output": (folder / "output/library").touch,
    "run python": lambda: subprocess.run([sys.executable, "-c", "import json"], check=True),
    "write given": lambda: (folder / "given/model").write_text(""),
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
