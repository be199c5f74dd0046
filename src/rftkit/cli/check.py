"""`rftkit check`."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from rftkit.cli.options import AsJson, ConfigArgument, Overrides
from rftkit.cli.signals import run_until_stopped


def check(
    config: ConfigArgument,
    groups: Annotated[
        int | None,
        Option(
            min=1,
            max=4096,
            help="How many tasks to try.",
            show_default="4, and a whole step if that is short",
        ),
    ] = None,
    audit: Annotated[
        bool, Option(help="Run the agent against scripted policies, to find flaws in its reward.")
    ] = True,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Try a few real rollouts, and say what would stop learning."""
    from rftkit.config.loading import load_config
    from rftkit.console import printable
    from rftkit.training.diagnostics import preflight

    loaded = load_config(config, overrides or ())
    work = preflight.check(loaded, groups or 4, may_time_a_step=not groups, audit=audit)
    found = run_until_stopped(work)
    print(json.dumps(asdict(found), indent=2) if as_json else printable(str(found)))
    if found.problems:
        raise Exit(1)
