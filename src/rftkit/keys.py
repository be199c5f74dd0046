"""API keys: reading one that can go in a header, and keeping it out of error texts."""

import os

from rftkit.errors import UsageError

HIDDEN = "[hidden]"


def read_key(variable: str) -> str:
    """The key in an environment variable, which is empty if there is none."""
    return checked_key(os.environ.get(variable, ""), variable)


def checked_key(key: str, name: str) -> str:
    """`key` without the newline that a file of secrets leaves. `name` stands for it in errors."""
    key = key.strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{name} must be one line of ASCII text.")
    return key


def without_key(text: str, key: str | None) -> str:
    """A server may quote the key that it refuses."""
    return text.replace(key, HIDDEN) if key else text
