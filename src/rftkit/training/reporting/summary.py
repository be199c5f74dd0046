"""A run's results, as data and in words."""

from dataclasses import asdict, dataclass
from pathlib import Path

from rftkit.evaluation.stages import StageGain, stage_gains
from rftkit.records import Eval, Json, Step
from rftkit.rollouts.describe import (
    describe_eval,
    describe_reward,
    describe_step,
    describe_teacher,
    validation_line,
)
from rftkit.store import Store
from rftkit.store.run_record import RunRecord
from rftkit.store.run_status import best_of, run_status
from rftkit.training.reporting.repeats import unrepeated


@dataclass(frozen=True)
class Summary:
    """A run's results. `adapter` is the PEFT folder that validated best, or else the latest."""

    run_dir: Path
    status: str
    steps: list[Step]
    evals: list[Eval]
    adapter: Path | None
    record: RunRecord
    stages: list[StageGain]

    @classmethod
    def of(cls, store: Store) -> "Summary":
        (status, record), best = run_status(store), store.run_dir / "best"
        adapter = best if best.is_dir() else None
        steps, evals = store.steps(), store.evals()
        return cls(store.run_dir, status, steps, evals, adapter, record, stage_gains(store))

    def to_json(self) -> Json:
        return {
            "status": self.status,
            **self.record,
            "adapter": self.adapter and str(self.adapter),
            "steps": [asdict(step) for step in self.steps],
            "evals": [asdict(evaluation) for evaluation in self.evals],
            "stages": [asdict(gain) for gain in self.stages],
        }

    def history(self) -> list[str]:
        """The lines that training printed, in their order."""
        lines = [(each.step, validation_line(each)) for each in self.evals]
        for at, step in reversed(list(enumerate(self.steps))):
            said = [f"step {step.step}  {describe_step(step)}"]
            said += [f"warning: {alarm}" for alarm in unrepeated(step, self.steps[:at])]
            lines.insert(0, (step.step, "\n".join(said)))
        if reason := self.record.get("stop_reason"):
            lines.append((len(self.steps), reason))
        return [line for _, line in sorted(lines, key=lambda entry: entry[0])]

    def __str__(self) -> str:
        updates = self.steps[-1].policy_step if self.steps else 0
        lines = [f"Run {self.run_dir}: {self.status}, {len(self.steps)} steps, {updates} updates"]
        if error := self.record.get("error"):
            lines.append(f"Error:   {error}")
        if self.status == "killed":
            lines.append("Its process ended without warning. Run the same command to go on.")
        best = best_of(self.evals)
        if best:
            lines.append(f"Before:  {describe_eval(self.evals[0])}")
            lines += [f"Warm start: {describe_eval(e)}" for e in self.evals if e.warm_started]
            if len(self.evals) > 1 and not self.evals[-1].warm_started:
                lines.append(f"After:   {describe_eval(self.evals[-1])}")
            if best is not self.evals[-1]:
                lines.append(f"Best:    {describe_eval(best)}, at step {best.step}")
            lines += [gain.sentence for gain in self.stages]
        elif rewarded := [step for step in self.steps if step.is_grpo]:
            first, last = (describe_reward(rewarded[at].reward_mean) for at in (0, -1))
            lines.append(f"Training reward: {first} at first, {last} at last (no validation tasks)")
        if self.steps and not updates:
            lines.append("Nothing was learned: no group had rollouts with different rewards.")
        if teacher := self.record.get("teacher"):
            lines.append(f"Teacher: {describe_teacher(teacher)}")
        if tokens := (totals := self.record.get("totals", {})).get("judge_prompt_tokens"):
            tokens += totals["judge_completion_tokens"]
            cost = f"${totals['judge_cost']:.4f}" if totals["judge_cost"] else "at an unknown price"
            lines.append(f"Judge:   {tokens:,} tokens, {cost}")
        if self.adapter:
            lines.append(f"Adapter: {self.adapter}")
        return "\n".join(lines)
