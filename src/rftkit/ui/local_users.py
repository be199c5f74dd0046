"""Tells who is at the other end of a loopback connection, which any user of a machine can open."""

import os
from contextlib import suppress
from pathlib import Path

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_ROOT = 0


def is_another_users(their_port: int, our_port: int) -> bool:
    """Whether a user other than ours or root has connected. Only Linux says."""
    for table in _SOCKET_TABLES:
        with suppress(OSError):
            for row in table.read_text().splitlines()[1:]:
                fields = row.split()
                ports = [int(address.partition(":")[2], 16) for address in fields[1:3]]
                if ports == [their_port, our_port] and int(fields[7]) not in (os.getuid(), _ROOT):
                    return True
    return False
