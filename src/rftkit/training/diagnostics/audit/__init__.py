"""The reward audit of `rftkit check`: the real agent, run against policies that do not try."""

from rftkit.training.diagnostics.audit.auditor import audit_reward
from rftkit.training.diagnostics.audit.report import Audit

__all__ = ["Audit", "audit_reward"]
