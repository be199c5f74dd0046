"""Hugging Face's loaders fail at length; this says what to do instead."""

from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from rftkit.errors import UsageError


@contextmanager
def loading(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"Cannot load {what}. {advice} A gated model needs HF_TOKEN. The loader said: {reason}"
        ) from None
