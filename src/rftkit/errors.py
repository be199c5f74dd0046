"""The two kinds of failure that the command line tells apart."""

__all__ = ["RunError", "UsageError"]


class RftError(Exception):
    """A failure whose message names the cause and the fix, so it needs no traceback."""


class UsageError(RftError):
    """A mistake in the user's config, files or set-up. The command exits with status 2."""


class RunError(RftError):
    """Work that started and could not go on. The command exits with status 1."""


def shortened(error: str, most: int) -> str:
    """Without its middle, since a traceback ends with its point and a message begins with it."""
    if len(error) <= most:
        return error
    return f"{error[: most // 2]} ... {error[-most // 2 :]}"
