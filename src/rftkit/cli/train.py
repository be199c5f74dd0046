"""`rftkit train`."""

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Option

from rftkit.cli.options import ConfigArgument, DashboardPort, Overrides, say
from rftkit.cli.signals import run_until_stopped
from rftkit.console import printable


def train(
    config: ConfigArgument,
    run_dir: Annotated[
        Path | None,
        Option(
            help="The run's folder. The same one again resumes.",
            show_default="runs/default beside the config",
        ),
    ] = None,
    overrides: Overrides = None,
    ui: Annotated[bool, Option(help="Serve the run's dashboard on loopback.")] = True,
    ui_port: DashboardPort = None,
) -> None:
    """Train the agent's model."""
    from rftkit import training
    from rftkit.config.loading import load_config, run_folder
    from rftkit.ui.launch import USUAL_PORT, on_demand

    loaded = load_config(config, overrides or ())
    folder = run_folder(loaded, run_dir)
    # The dashboard must not take a port that the runtime is about to need.
    port = 0 if loaded.runtime.port == (ui_port or USUAL_PORT) else ui_port

    async def main() -> training.Summary:
        async with on_demand(folder, port) if ui else nullcontext():
            return await training.train(loaded, run_dir=folder)

    print(printable(str(run_until_stopped(main()))))
    say(f"To read its rollouts, run: rftkit ui {shlex.quote(str(folder))}")
