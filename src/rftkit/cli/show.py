"""`rftkit show`."""

import json
from pathlib import Path
from typing import Annotated

import typer


def show(
    run_dir: Annotated[Path, typer.Argument(help="A run's folder, live or finished.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
) -> None:
    """Show a run's steps, validations and warnings."""
    from rftkit.store import Store
    from rftkit.training.progress import printable
    from rftkit.training.summary import Summary

    with Store.read(run_dir) as store:
        summary = Summary.of(store)
    if as_json:
        print(json.dumps(summary.to_json(), indent=2))
    else:
        print(printable("\n".join([*summary.history(), str(summary)])))
