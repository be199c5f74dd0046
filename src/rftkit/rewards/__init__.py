"""From what agents and the judge reported to the groups that GRPO compares."""
