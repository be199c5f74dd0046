"""Turns a missing framework into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"rftkit_adapters.{extra} needs {error.name}. Run: pip install 'rftkit[{extra}]'",
            name=error.name,
        ) from None
