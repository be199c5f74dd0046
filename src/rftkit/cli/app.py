"""Gathers the commands. Each imports what it needs only when it runs, to keep `--help` quick."""

import typer

from rftkit.cli import check, eval, export, serve, show, tasks, train, worker

app = typer.Typer(
    help="Train the agent you already deploy with reinforcement learning.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (
    train.train,
    check.check,
    eval.eval,
    show.show,
    export.export,
    serve.serve,
    worker.worker,
):
    app.command()(command)
app.add_typer(tasks.app, name="tasks")
