"""The gateway that agents call: it samples from the policy and records every turn and reward."""

from rftkit.runtime.live import LiveRollout
from rftkit.runtime.rollouts import Standalone
from rftkit.runtime.runtime import Runtime

__all__ = ["LiveRollout", "Runtime", "Standalone"]
