"""The arguments and options that several commands share, and how they print progress."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rftkit.console import printable

ConfigArgument = Annotated[Path, Argument(help="An rft.toml, or the folder that holds it.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.steps=5."),
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
PriceOption = Annotated[
    str | None,
    Option(
        "--price",
        metavar="IN,OUT",
        help="Dollars for a million tokens of the production model. A third figure is for cached.",
        show_default="its list price, if known",
    ),
]
ServerCost = Annotated[
    float | None, Option(help="Dollars a month for the small model's server.", show_default="500")
]
Port = Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")]
DashboardPort = Annotated[
    int | None,
    Option(min=0, max=65535, help="For the dashboard. 0 picks one.", show_default="8710 if free"),
]
TlsCert = Annotated[Path | None, Option(help="A PEM certificate, for HTTPS.")]
TlsKey = Annotated[Path | None, Option(help="The certificate's PEM key.")]


def say(text: str) -> None:
    """Print progress or advice. Standard output is kept for results, which may be piped."""
    print(printable(text), file=sys.stderr, flush=True)


def warn(*warnings: str) -> None:
    for warning in warnings:
        say(f"warning: {warning}")
