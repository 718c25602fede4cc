"""Reads the log of a command while it runs."""

import os
import re
import select

from support import wait_until


def wait_for_log(process, pattern):
    """Consumes the command's stderr up to a match, and returns the match."""
    said = bytearray()

    def found():
        if select.select([process.stderr], [], [], 0)[0]:
            said.extend(more := os.read(process.stderr.fileno(), 1 << 16))
            assert more, f"it ended without {pattern!r}:\n{said.decode()}"
        return re.search(pattern, said.decode(errors="replace"))

    return wait_until(found, repr(pattern))
