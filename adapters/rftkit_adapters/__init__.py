"""Point a framework's model calls at the current rollout."""
