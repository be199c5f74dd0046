"""Gathers the commands. Each imports what it needs only when it runs, to keep `--help` quick."""

import importlib
import importlib.util

import typer

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Train the agent you already deploy with reinforcement learning."""


for _name in ("train", "check", "eval", "show", "export", "serve", "worker", "tasks"):
    if importlib.util.find_spec(f"rftkit.cli.{_name}"):
        _module = importlib.import_module(f"rftkit.cli.{_name}")
        if _name == "tasks":
            app.add_typer(_module.app, name=_name)
        else:
            app.command(_name)(getattr(_module, _name))
