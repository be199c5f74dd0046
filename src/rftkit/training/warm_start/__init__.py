"""The warm start: supervised steps on transcripts, which come before a run's steps of GRPO."""

from rftkit.training.warm_start.stage import WarmStart

__all__ = ["WarmStart"]
