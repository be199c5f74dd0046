"""The `rftkit` command. Its modules parse options, call the other packages, and print."""

import sys

from rftkit.console import keep_logs_printable, printable
from rftkit.errors import RftError, UsageError

# The command's entry point is installed with the bare SDK, which has none of these.
_EXTRA_OF = {
    **dict.fromkeys(("aiohttp", "orjson", "rich", "typer"), "worker"),
    **dict.fromkeys(("boto3", "botocore"), "aws"),
    "ray": "ray",
}


def main() -> None:
    keep_logs_printable()
    try:
        from rftkit.cli.app import app

        app(prog_name="rftkit")
    except ModuleNotFoundError as error:
        _exit(_missing(error.name or ""))
    except RftError as error:
        _exit(error)


def _missing(module: str) -> UsageError:
    extra = _EXTRA_OF.get(module.partition(".")[0], "train")
    if sys.argv[1:2] != ["worker"] and extra == "worker":
        extra = "train"
    if extra == "train" and sys.version_info < (3, 12):
        return UsageError(
            "This command needs Python 3.12 or newer. Make an environment with it, for example "
            "`uv venv --python 3.12`, and run: pip install 'rftkit[train]'"
        )
    return UsageError(f"This command needs {module}. Run: pip install 'rftkit[{extra}]'")


def _exit(error: RftError) -> None:
    print(printable(f"error: {error}"), file=sys.stderr)
    sys.exit(2 if isinstance(error, UsageError) else 1)
