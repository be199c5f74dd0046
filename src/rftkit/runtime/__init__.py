"""The gateway that agents call: it samples from the policy and records every turn and reward.

A model call comes in by `http`, is translated by `apis`, and goes through `gateway` to `model`.
A report comes in by `http` too, and goes to its rollout in `rollouts`.
"""

from rftkit.runtime.rollouts.live_rollout import LiveRollout
from rftkit.runtime.rollouts.registry import Standalone
from rftkit.runtime.runtime import Runtime

__all__ = ["LiveRollout", "Runtime", "Standalone"]
