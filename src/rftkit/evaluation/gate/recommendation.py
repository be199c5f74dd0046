"""What a gate's report means for the switch, and the commands to run next."""

import os
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rftkit.evaluation.gate.cascade_report import WORTH_TRYING
from rftkit.evaluation.gate.report import GateReport, Invocation
from rftkit.records import Json
from rftkit.sdk.payload import PRODUCTION
from rftkit.sdk.routing import route

Choice = Literal["switch", "route", "wait"]

_HEADLINES: dict[Choice, str] = {
    "switch": "Switch",
    "route": "Route part of the traffic",
    "wait": "Do not switch yet",
}
_NOT_FOR_A_CASCADE = ("--api-base", "--api-key-env", "--temperature")
_CANARY = "0.1"
_CONFIG_FILE = "rft.toml"


@dataclass(frozen=True)
class Action:
    """Something to do, and the `command` for it."""

    text: str
    command: str


@dataclass(frozen=True)
class Recommendation:
    """`reason` is in plain words, and `actions` are in their order."""

    choice: Choice
    headline: str
    reason: str
    actions: list[Action]

    def __str__(self) -> str:
        lines = [f"{self.headline}. {self.reason}"]
        for action in self.actions:
            lines += [action.text, f"  {action.command}"]
        return "\n".join(lines)


def recommend(report: GateReport, run_dir: Path) -> Recommendation:
    choice = choice_of(report)
    commands = _Commands(report, run_dir)
    actions = _to_improve(report, commands) if choice == "wait" else _to_ship(report, commands)
    return Recommendation(choice, _HEADLINES[choice], _reason(report), actions)


def choice_of(report: GateReport) -> Choice:
    if report.verdict != "pass" or report.format == 1:
        return "wait"
    return "route" if report.cascade else "switch"


def candidate_of(report: GateReport) -> str:
    """The small model that was measured, as it is called after "the"."""
    if report.endpoint:
        return "deployed model"
    return "tuned model" if report.policy_step else "untrained model"


def _reason(report: GateReport) -> str:
    if report.format == 1:
        return "This gate may have cut production's replies short."
    if report.obstacles:
        return "This gate could not reach a verdict."
    ours = "cascade" if report.cascade else candidate_of(report)
    theirs = report.against or PRODUCTION
    if report.judged:
        figure, level = f"the {ours}'s win rate against {theirs}", "one half"
    else:
        figure, level = f"the {ours}'s mean reward", f"{theirs}'s"
    gap = f"{report.margin:g} below {level}"
    reason = {
        "pass": f"With 95% confidence, {figure} is at most {gap}.",
        "fail": f"With 95% confidence, {figure} is more than {gap}.",
        "undecided": f"These tasks do not show that {figure} is at most {gap}.",
    }[report.verdict]
    if report.cascade:
        reason += " In a cascade, production answers what the small model is unsure of."
    return reason


def _to_ship(report: GateReport, commands: "_Commands") -> list[Action]:
    if not report.endpoint:
        return [
            Action("Export these weights.", export_command(commands.run_dir, report.step)),
            Action(
                "Serve the export, and gate that server, since its answers may differ a little.",
                commands.gate(endpoint="SERVER_URL"),
            ),
        ]
    variables = report.cascade.variables if report.cascade else {route.URL: report.endpoint}
    variables = variables | {route.SHARE: _CANARY, "RFT_CAPTURE": "captured"}
    settings = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    others = f"{route.KEY} if the server has a key"
    if route.MODEL not in variables:
        others += f", and {route.MODEL} if it asks for a model's name"
    return [
        Action(
            "Start a canary on one call in ten: set these where the agent runs, and restart it. "
            f"Add {others}.",
            f"export {settings}",
        ),
        Action(
            f"Compare the routed calls with the others, and then raise {route.SHARE}.",
            "rftkit transcripts summary captured",
        ),
    ]


def _to_improve(report: GateReport, commands: "_Commands") -> list[Action]:
    again = commands.gate()
    if report.format == 1:
        return [Action("Run the gate again.", again)]
    if report.obstacles:
        if any("--fresh" in each for each in report.obstacles):
            again += " --fresh"
        return [Action("Mend what stood in the way, and run the gate again.", again)]
    actions = []
    if report.cascade_hint.startswith(WORTH_TRYING):
        text = "Gate a cascade, in which production answers what the small model is unsure of."
        actions.append(Action(text, commands.gate(cascade=True)))
    difference = report.difference.mean if report.difference else 0
    if report.more_tasks and difference > -report.margin:
        actions.append(Action("Add tasks to tasks.test, and gate again.", again))
        if difference >= 0:
            return actions
    lead = "Or make" if actions else "Make"
    then = "deploy the new weights, and gate them" if report.endpoint else "gate the new weights"
    how = "raise train.steps, or train.patience if the run stopped improving, and train on"
    return [
        *actions,
        Action(f"{lead} the model better: {how}.", commands.train()),
        Action(f"Then {then}.", commands.gate(best=True)),
    ]


class _Commands:
    """Spells commands for the run and the config that a gate had."""

    def __init__(self, report: GateReport, run_dir: Path) -> None:
        self._report, self.run_dir = report, run_dir
        self._given = report.invocation or Invocation()

    def train(self) -> str:
        overrides = self._given.options.get("--set", [])
        return self._command("train", {"--set": overrides})

    def gate(self, cascade: bool = False, endpoint: str = "", best: bool = False) -> str:
        """The same gate, but for these changes."""
        report = self._report
        options = {"--gate": [f"{report.margin:g}"], **self._given.options}
        if not best:
            options["--step"] = [str(report.step)]
        if endpoint or report.endpoint:
            options["--endpoint"] = [endpoint or report.endpoint]
        if cascade or report.cascade:
            options = {
                name: each for name, each in options.items() if name not in _NOT_FOR_A_CASCADE
            }
            return f"{self._command('eval', options)} --cascade"
        baseline = report.against or (report.production.source if report.production else PRODUCTION)
        if baseline != PRODUCTION:
            options["--model"] = [baseline]
        return self._command("eval", options)

    def _command(self, verb: str, options: dict[str, list[str]]) -> str:
        words = [
            "rftkit",
            verb,
            _typed(Path(self._given.config)),
            "--run-dir",
            _typed(self.run_dir),
        ]
        for name, values in options.items():
            for value in values:
                words += [name, value]
        return shlex.join(words)


def first_gate_command(run_dir: Path, config: Json) -> str:
    """A run does not record its config's path, so that is looked for beside its tasks or itself."""
    tasks = config.get("tasks", {}).get("train")
    neighbours = [Path(tasks), run_dir.parent] if isinstance(tasks, str) else [run_dir.parent]
    beside = (each.parent / _CONFIG_FILE for each in neighbours)
    found = next(filter(os.path.isfile, beside), Path(_CONFIG_FILE))
    words = ["rftkit", "eval", _typed(found), "--run-dir", _typed(run_dir), "--gate", "0.05"]
    return shlex.join(words)


def export_command(run_dir: Path, step: int | None = None) -> str:
    words = ["rftkit", "export", _typed(run_dir), "--format", "merged", "-o", "my-model"]
    if step is not None:
        words += ["--step", str(step)]
    return shlex.join(words)


def _typed(path: Path) -> str:
    """A path as one would type it in the working folder."""
    with suppress(OSError, ValueError):
        path = path.relative_to(Path.cwd())
    return f"./{path}" if str(path).startswith("-") else str(path)
