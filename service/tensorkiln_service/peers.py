"""Which user of this machine is at the other end of a connection. Linux lists it in /proc."""

from __future__ import annotations

import asyncio
import ipaddress
import struct
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

Address = tuple[str, int]
# The kernel writes a table in pieces, and may skip a row while other sockets come and go.
_READINGS = 3


class Peer:
    def __init__(self, theirs: Address, ours: Address) -> None:
        self._ends = (theirs, ours)

    @cached_property
    def user(self) -> int | None:
        """The id of the user who made the socket. None if it is not open on this machine."""
        for _ in range(_READINGS):
            for table, width in (("tcp", 4), ("tcp6", 16)):
                with suppress(OSError, ValueError):
                    ends = [_spell(end, width) for end in self._ends]
                    if (user := _owner(Path("/proc/net", table), ends)) is not None:
                        return user
        return None


class PeerProtocol(HttpToolsProtocol):
    """Gives the requests of each connection its `Peer`, as `scope["state"]["peer"]`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        ends = [transport.get_extra_info(name) for name in ("peername", "sockname")]
        if all(ends):
            self.app_state = self.app_state | {"peer": Peer(*(end[:2] for end in ends))}


def _spell(end: Address, width: int) -> str:
    """As a table has it. An IPv6 socket that talks to an IPv4 one has mapped addresses."""
    packed = ipaddress.ip_address(end[0]).packed
    if len(packed) > width:
        raise ValueError("an IPv6 address is not in the IPv4 table")
    if len(packed) < width:
        packed = ipaddress.IPv6Address(f"::ffff:{end[0]}").packed
    words = "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", packed))
    return f"{words}:{end[1]:04X}"


def _owner(table: Path, ends: list[str]) -> int | None:
    with table.open() as rows:
        for fields in map(str.split, rows):
            # A socket that was closed lingers with no inode, and is then listed as root's.
            if fields[1:3] == ends and fields[9] != "0":
                return int(fields[7])
    return None
