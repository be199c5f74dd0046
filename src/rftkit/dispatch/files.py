"""Room for a connection per rollout."""

import contextlib
import sys


def raise_file_limit() -> None:
    """The usual soft limit on open files is 1,024, and 256 on macOS."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS claims that there is no hard limit, but may refuse anything above 10,240.
    for wanted in (65_536, 10_240):
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):
            if 0 <= soft < limit:
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return
