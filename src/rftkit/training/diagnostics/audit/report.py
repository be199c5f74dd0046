"""What the reward audit found, and how it is printed."""

import textwrap
from dataclasses import dataclass

from rftkit.records import Json, Trajectory
from rftkit.rewards.judge.transcript import transcript
from rftkit.rewards.success import SETTING

_TRANSCRIPT_CHARS, _LINE_CHARS, _LAST_MESSAGES = 4000, 200, 6


@dataclass(frozen=True, slots=True)
class Flaw:
    """A way to earn reward without doing the task, with a rollout that shows it."""

    code: str
    text: str
    transcript: list[Json]

    @classmethod
    def shown_by(cls, code: str, text: str, trajectory: Trajectory) -> "Flaw":
        return cls(code, text, transcript(trajectory.turns, _TRANSCRIPT_CHARS))

    def __str__(self) -> str:
        lines = ["    ..."] * (len(self.transcript) > _LAST_MESSAGES)
        for message in self.transcript[-_LAST_MESSAGES:]:
            calls = (f"{c['name']}({c['arguments']})" for c in message.get("tool_calls", ()))
            text = textwrap.shorten(" ".join([message["content"], *calls]), _LINE_CHARS)
            lines.append(f"    {message['role']}: {text or '(empty)'}")
        return "\n".join([f"reward flaw: {self.text}", *lines])


@dataclass(frozen=True, slots=True)
class Audit:
    """`rollouts` are the extra ones that it ran. Unless it `knows_success`, nothing could pass."""

    rollouts: int
    tasks: int
    flaws: list[Flaw]
    knows_success: bool

    def __str__(self) -> str:
        count = len(self.flaws)
        found = f"{count or 'no'} flaw{'s' * (count > 1)} found"
        if not self.knows_success:
            found = f"audited only in part, as {SETTING} is not set: {found}"
        return f"{found} in {self.rollouts} scripted rollouts (--no-audit skips them)"
