"""`rftkit transcripts`: read transcripts, and manage captured calls and their feedback."""

import json
import sys
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rftkit.cli.options import AsJson, PriceOption, ServerCost, say, warn
from rftkit.console import printable, printable_json
from rftkit.errors import UsageError
from rftkit.files import make_output_private

_Captured = Annotated[str, Argument(help="The folder or s3:// prefix that RFT_CAPTURE names.")]
_Source = Annotated[
    str, Argument(help="A file, a folder, a run's folder, s3://bucket/prefix or hf://name.")
]
_Groups = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Print only this group of `summary`. It may be repeated."),
]
_RewardFrom = Annotated[
    str | None,
    Option(metavar="SCORE", help="The traces' score that is the reward; -SCORE if low is good."),
]


def show(
    source: _Source,
    limit: Annotated[int | None, Option(min=1, help="Print only this many.")] = None,
    group: _Groups = None,
    reward_from: _RewardFrom = None,
) -> None:
    """Print transcripts as training reads them, as JSON Lines."""
    from rftkit.transcripts import read_transcripts, to_line
    from rftkit.transcripts.findings import Findings
    from rftkit.transcripts.logs.scores import ask_for_score
    from rftkit.transcripts.replies import Faults, describe_faults

    faults = Faults()
    findings = Findings()
    transcripts = read_transcripts(
        source, warn, faults=faults, groups=group or (), reward_from=reward_from, findings=findings
    )
    lines = map(to_line, islice(transcripts, limit))
    make_output_private()
    sys.stdout.buffer.writelines(map(printable_json, lines))
    sys.stdout.flush()
    if findings.score is None:
        warn(ask_for_score(findings.scores, "--reward-from"))
    if faults:
        say(describe_faults(faults))


def feedback(
    source: _Captured,
    file: Annotated[str, Argument(help="A table with the columns id and reward.")],
    as_json: AsJson = False,
) -> None:
    """Give captured calls their rewards from a table. For a folder, print each model's mean."""
    from rftkit.evaluation.feedback_summary import feedback_summary
    from rftkit.transcripts.captured import CapturedCalls
    from rftkit.transcripts.feedback import add_feedback, without_call

    captured = CapturedCalls(source)
    ids = add_feedback(captured, file, warn)
    say(f"Stored feedback for {len(ids):,} {'call' if len(ids) == 1 else 'calls'}.")
    if "://" not in source:
        found = feedback_summary(captured, warn)
        print(json.dumps(asdict(found), indent=2) if as_json else printable(str(found)))
        return
    # On S3, that table would cost a request for every call there.
    if unknown := without_call(captured, ids):
        warn(
            f"{len(unknown):,} of them have no captured call, such as {unknown[0]}. Their feedback "
            "is kept, and counts if the call is saved later."
        )
    if as_json:
        print(json.dumps({"unknown_ids": unknown}, indent=2))


def summary(
    source: _Source,
    as_json: AsJson = False,
    reward_from: _RewardFrom = None,
    price: PriceOption = None,
    server_cost: ServerCost = None,
) -> None:
    """Say what a source holds, with its rewards, its cost and how a canary is doing."""
    from rftkit.evaluation.cost import Prices
    from rftkit.evaluation.source_summary import SourceSummary

    found = SourceSummary(source, warn, reward_from, Prices.parse(price, server_cost))
    print(json.dumps(found.as_json(), indent=2) if as_json else printable(str(found)))


def tasks(
    source: _Source,
    min_reward: Annotated[
        float | None, Option(help="The lowest reward that is good.", show_default="1")
    ] = None,
    require_reward: Annotated[
        bool, Option("--require-reward", help="Leave out conversations that have no reward.")
    ] = False,
    unrated_from: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL",
            help="A model whose conversations are good even with no reward. It may be repeated.",
            show_default="the one that is replaced",
        ),
    ] = None,
    max_transcripts: Annotated[
        int, Option(min=1, help="Of more good ones than this, use a random sample.")
    ] = 5000,
    group: _Groups = None,
    reward_from: _RewardFrom = None,
) -> None:
    """Print a task for each good conversation, with its answer as `reference`, as JSON Lines."""
    import orjson

    from rftkit.tasks.settings import TranscriptSettings
    from rftkit.transcripts.as_tasks import task_rows
    from rftkit.transcripts.choosing import Chooser, Criteria

    settings = TranscriptSettings.model_construct(
        require_reward=require_reward,
        unrated_from=unrated_from,
        group=group,
        reward_from=reward_from,
        max_transcripts=max_transcripts,
    )
    chooser = Chooser(Criteria("", settings, min_reward, seed=0), warn)
    good = chooser.read(source, Path())
    rows = list(task_rows(good))
    left_out = chooser.describe("Left out")
    if not rows:
        raise UsageError(
            f"{source} has no good conversation with a question and its answer. {left_out}".strip()
        )
    make_output_private()
    lines = (orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
    sys.stdout.buffer.writelines(map(printable_json, lines))
    sys.stdout.flush()
    say(f"Made {len(rows):,} distinct tasks of {len(good):,} good transcripts. {left_out}".strip())


def delete(
    source: _Captured, ids: Annotated[list[str], Argument(help="The ids of the calls.")]
) -> None:
    """Delete captured calls and their feedback."""
    from rftkit.transcripts.captured import CapturedCalls

    captured = CapturedCalls(source)
    # The transcripts of a call that held several conversations are numbered after a slash.
    wanted = dict.fromkeys(each.partition("/")[0] for each in ids)
    unknown = [each for each in wanted if not captured.delete(each)]
    say(f"Deleted {len(wanted) - len(unknown):,} of {len(wanted):,} calls.")
    if unknown:
        raise UsageError(f"{source} has no call with the id {', '.join(unknown)}.")
