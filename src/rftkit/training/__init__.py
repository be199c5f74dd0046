"""Training from a script or a notebook: `await rftkit.training.train("rft.toml")`."""

from rftkit.training.run import train
from rftkit.training.summary import Summary

__all__ = ["Summary", "train"]
