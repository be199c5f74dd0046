"""`rftkit train`."""

from pathlib import Path
from typing import Annotated

import typer

from rftkit.cli.options import ConfigArgument, Overrides, run_until_stopped


def train(
    config: ConfigArgument,
    run_dir: Annotated[
        Path | None,
        typer.Option(
            help="The run's folder. The same one again resumes.",
            show_default="runs/default beside the config",
        ),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Train the agent's model."""
    from rftkit import training
    from rftkit.training.config_file import load_config

    loaded = load_config(config, overrides or ())
    print(run_until_stopped(training.train(loaded, run_dir=run_dir)))
