"""Says why a run is not learning."""

from collections.abc import Sequence

from rftkit.backends import Update
from rftkit.store import Step
from rftkit.training.collector import Collected
from rftkit.training.config import Config


def review(
    batch: Sequence[Collected], update: Update, earlier: Sequence[Step], config: Config
) -> tuple[dict[str, float], list[str]]:
    """Measures of this step's health, and a warning for each thing that is wrong."""
    flat = sum(group.comparison.outcome == "flat" for group in batch)
    return {"flat_groups": flat}, _no_signal(batch, config.eval.success_threshold)


def _no_signal(batch: Sequence[Collected], success_threshold: float) -> list[str]:
    """GRPO learns only from differences within a group, so a batch of flat ones teaches nothing."""
    flat = [group.comparison for group in batch if group.comparison.outcome == "flat"]
    if not flat or any(group.comparison.groups for group in batch):
        return []
    solved = sum(min(group.totals.values()) >= success_threshold for group in flat)
    parts = ["No group has signal, so no update was made: each task's rollouts got equal rewards."]
    if solved:
        parts.append(f"Always solved: {solved} of {len(flat)} tasks. Add harder ones.")
    if solved < len(flat):
        parts.append(
            f"Never solved: {len(flat) - solved} of {len(flat)} tasks. Give partial credit, "
            "add easier tasks, or raise train.group_size."
        )
    return [" ".join(parts)]
