"""`rftkit eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from rftkit.cli.options import AsJson, ConfigArgument, Overrides, PriceOption, ServerCost
from rftkit.cli.signals import run_until_stopped
from rftkit.errors import UsageError
from rftkit.keys import without_url_secrets


def eval(
    config: ConfigArgument,
    run_dir: Annotated[
        Path | None, Option(help="The run to read.", show_default="runs/default beside the config")
    ] = None,
    step: Annotated[
        str | None, Option(help="best, latest or a number.", show_default="best")
    ] = None,
    model: Annotated[
        str | None,
        Option(
            help="A baseline to measure too: production, which is the agent as it is deployed, or "
            "a LiteLLM model.",
            show_default="production with --gate, else none",
        ),
    ] = None,
    api_base: Annotated[str | None, Option(help="The baseline's URL.")] = None,
    api_key_env: Annotated[
        str | None, Option(help="The variable with its key, if not the provider's usual.")
    ] = None,
    samples: Annotated[
        int | None, Option(help="Rollouts for each task.", show_default="eval.samples")
    ] = None,
    temperature: Annotated[
        float | None,
        Option(
            help="For the small model. A baseline gets the agent's own.",
            show_default="eval.temperature",
        ),
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="Use only this many tasks.")] = None,
    margin: Annotated[
        float | None,
        Option(
            "--gate", help="Exit 0 only if the tuned model is at most this much worse than --model."
        ),
    ] = None,
    cascade: Annotated[
        bool,
        Option("--cascade", help="With --gate, gate the small model with production behind it."),
    ] = False,
    endpoint: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="Measure this deployed server in place of the checkpoint. It gets the key in "
            "RFT_ROUTE_KEY.",
        ),
    ] = None,
    price: PriceOption = None,
    server_cost: ServerCost = None,
    by: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="With --gate, a task column to slice by. Repeatable."),
    ] = None,
    fresh: Annotated[
        bool, Option("--fresh", help="Run every rollout again, and use none that is stored.")
    ] = False,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Compare the base model with a checkpoint, or gate the switch from production."""
    from rftkit.config.loading import load_config, run_folder
    from rftkit.console import printable
    from rftkit.evaluation.comparison import evaluate
    from rftkit.evaluation.cost import Prices
    from rftkit.rollouts.outside import outside_model
    from rftkit.sdk.payload import PRODUCTION

    if (api_base or api_key_env) and not model:
        raise UsageError("--api-base and --api-key-env belong to a baseline. Name it with --model.")
    if by and margin is None:
        raise UsageError("--by slices a gate's report. Add --gate with a margin, such as 0.05.")
    if margin is None and (cascade or price or server_cost is not None):
        raise UsageError(
            "--cascade, --price and --server-cost belong to a gate. Add --gate with a margin, such "
            "as 0.05."
        )
    if cascade and temperature:
        raise UsageError(
            "A cascade asks the small model at temperature 0. Leave out --temperature."
        )
    prices = Prices.parse(price, server_cost)
    given = {"samples": samples, "temperature": temperature}
    flags = [f"eval.{key}={value}" for key, value in given.items() if value is not None]
    loaded = load_config(config, [*(overrides or ()), *flags])
    folder = run_folder(loaded, run_dir)
    if margin is not None:
        from rftkit.evaluation.gate.recommendation import recommend
        from rftkit.evaluation.gate.report import Invocation
        from rftkit.evaluation.gate.run import gate

        repeated = _spelled(
            set=overrides,
            by=by,
            price=price,
            server_cost=server_cost,
            samples=samples,
            temperature=temperature,
            api_base=api_base,
            api_key_env=api_key_env,
        )
        production = outside_model(model or PRODUCTION, api_base, api_key_env)
        gating = gate(
            loaded,
            folder,
            step or "best",
            production,
            margin,
            cascade=cascade,
            endpoint=endpoint,
            prices=prices,
            by=by or (),
            limit=limit,
            fresh=fresh,
            invocation=Invocation(str(config.absolute()), repeated),
        )
        report = run_until_stopped(gating)
        words = f"{report}\n\n{recommend(report, folder)}"
        print(json.dumps(asdict(report), indent=2) if as_json else printable(words))
        raise Exit(0 if report.verdict == "pass" else 1)
    # A baseline is of use before there is any run.
    needs_run = run_dir or step or not (model or endpoint)
    run = folder if needs_run or (folder / "best").exists() else None
    baseline = outside_model(model, api_base, api_key_env) if model else None
    work = evaluate(
        loaded, run, step or "best", outside=baseline, endpoint=endpoint, limit=limit, fresh=fresh
    )
    card = run_until_stopped(work)
    print(json.dumps(card.to_json(), indent=2) if as_json else printable(str(card)))


def _spelled(**options: list[str] | str | float | None) -> dict[str, list[str]]:
    """The options that were given, as they are typed. A report is shared, so it gets no secret."""
    spelled = {}
    for name, given in options.items():
        if given is not None:
            values = given if isinstance(given, list) else [str(given)]
            spelled[f"--{name.replace('_', '-')}"] = list(map(without_url_secrets, values))
    return spelled
