"""`rftkit export`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from rftkit.cli.options import say
from rftkit.errors import UsageError


def export(
    run_dir: Annotated[Path, Argument(metavar="DIR", help="The run's folder.")],
    format_: Annotated[
        Literal["jsonl", "parquet", "transitions", "adapter", "merged"] | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="jsonl or parquet: a row for each rollout. transitions: a line for each turn. "
            "adapter: the model for PEFT. merged: the whole model, for transformers.",
            show_default="jsonl, or the output's extension",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            help="A file to write, or a new folder for a model.",
            show_default="standard output",
        ),
    ] = None,
    step: Annotated[
        str | None, Option(help="A model's step: best, latest or a number.", show_default="best")
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None,
        Option(
            help="A merged model's weights. bfloat16 halves them, and rounds off some training.",
            show_default="float32",
        ),
    ] = None,
) -> None:
    """Write out a run's model or its rollouts. The run may still be going."""
    chosen = format_ or (output.suffix[1:].lower() if output else "jsonl")
    if not format_ and chosen not in ("jsonl", "parquet"):
        raise UsageError(
            f"The name {output} does not say what to write. Add --format: adapter or merged for "
            "the model, or jsonl, parquet or transitions for the rollouts."
        )
    is_model = chosen in ("adapter", "merged")
    if step is not None and not is_model:
        raise UsageError("--step chooses a model. Add --format adapter or --format merged.")
    if dtype and chosen != "merged":
        raise UsageError("--dtype is for --format merged only.")
    if output is None and (is_model or chosen == "parquet"):
        place = "a new folder" if is_model else "a file"
        raise UsageError(f"--format {chosen} cannot be printed. Name {place} with --output.")
    if output and is_model:
        from rftkit.export.model import export_model

        merged_as = (dtype or "float32") if chosen == "merged" else None
        export_model(run_dir, step, merged_as, output, say)
        print(output)
    else:
        from rftkit.export.rollouts import export_rollouts

        export_rollouts(run_dir, chosen, output)
