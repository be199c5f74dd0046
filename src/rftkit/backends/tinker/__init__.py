"""The `tinker` kind: Tinker samples and trains, through ART's `TinkerNativeBackend`."""

from rftkit.backends.tinker.driver import create

__all__ = ["create"]
