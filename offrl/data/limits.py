"""Limits on input, far above real use. Past one, a file is refused before anything large is allocated."""

import os
from contextlib import suppress
from pathlib import Path

MAX_ACTIONS = 65_536
MAX_STATES = 1_000_000  # Larger integers are read as quantities, not as the numbers of states.
MAX_ROWS = 1_000_000_000
MAX_ROW_BYTES = 2**28
MAX_LINE_BYTES = 2**24  # Of a text file.
MAX_DEPTH = 32  # Of groups, and of links that lead to links.
MAX_LEAVES = 1_000  # Arrays and groups in one observation.
MAX_COLUMNS = 100_000  # Fields beside one another in a group or a table.
MAX_MAGNITUDE = 1e18  # The square of anything larger comes close to overflowing float32.

# Arrays that are less than half written, or unpack to more than MAX_EXPANSION times their size, may declare
# FREE_BYTES between them.
FREE_BYTES = 2**26
MAX_EXPANSION = 5_000


def memory_bytes() -> int:
    """The least of the machine's memory and any limit on this process or its container."""
    if not hasattr(os, "sysconf"):
        return 2**62
    import resource  # Like sysconf, it is not on Windows.

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    with suppress(OSError, ValueError):  # Outside a container the file is missing, or says "max".
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)
