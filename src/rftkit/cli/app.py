"""Gathers the commands. Each imports what it needs only when it runs, to keep `--help` quick."""

from typing import Annotated

import typer

from rftkit.cli import check, eval, export, init, serve, show, tasks, train, ui, worker

app = typer.Typer(
    help="Train the agent you already deploy with reinforcement learning.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    init.init,
    train.train,
    check.check,
    eval.eval,
    show.show,
    ui.ui,
    export.export,
    serve.serve,
    worker.worker,
):
    app.command()(command)
app.add_typer(tasks.app, name="tasks")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"rftkit {version('rftkit')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass
