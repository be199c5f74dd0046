"""`rftkit ui`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rftkit.cli.options import DashboardPort, TlsCert, TlsKey, say
from rftkit.cli.signals import serve_until_stopped


def ui(
    folders: Annotated[
        list[Path] | None, Argument(help="Runs, or folders of runs.", show_default="this folder")
    ] = None,
    port: DashboardPort = None,
    host: Annotated[
        str, Option(help="The address to listen on. Beyond loopback, set RFT_ADMIN_TOKEN.")
    ] = "127.0.0.1",
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Another name that browsers use, such as a proxy's."),
    ] = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Browse runs' curves and rollouts, live or finished."""
    from rftkit.runtime.http.listening import tls_context
    from rftkit.ui.standalone import serve_dashboard

    folders, tls = folders or [Path.cwd()], tls_context(tls_cert, tls_key)
    serve_until_stopped(partial(serve_dashboard, folders, host, port, allow_host or [], tls, say))
