"""Lists the rollouts that match. Text has no index, so a search answers with what it has so far."""

import re
import time
from collections.abc import Iterator
from typing import Annotated, Literal, get_args

from pydantic import Field, FiniteFloat
from pydantic import Json as Parsed

from rftkit.records import Cause, Json, RolloutRecord, Split
from rftkit.store.queries import Filter, Order, Outcome
from rftkit.ui.conversation import card, texts_of
from rftkit.ui.runs import Count, Run

PAGE = 50
SECONDS = 0.4

_CANDIDATES, _BATCH = 20_000, 100
_CONTEXT = 60
# Pages show a long id by this many of its characters.
_SHORT_ID = 8
# Training finds these in rollouts that the store holds as sound.
_DEDUCED = (Cause.NO_REWARD, Cause.NO_MODEL_CALL, Cause.INVALID_REWARD)
_MARKS = {"passed": True, "not_passed": False}

_Mark = Literal["passed", "not_passed"]


def search_page(
    run: Run,
    q: Annotated[str, Field(max_length=500)] = "",
    split: Split | None = None,
    step: Count | None = None,
    task: str | None = None,
    outcome: Outcome | _Mark | Cause | None = None,
    min: FiniteFloat | None = None,
    max: FiniteFloat | None = None,
    order: Order = "newest",
    among: Count | None = None,
    offset: Count = 0,
) -> Json:
    """A page of matches. `searched` is the `offset` to go on from, or `total` at the end."""
    deadline = time.monotonic() + SECONDS
    q, task = q.strip(), task and task.strip()  # What is pasted often has a space at one end.
    among = run.queries.rollout_count() if among is None else among
    cause = outcome if isinstance(outcome, Cause) else None
    state = next((each for each in get_args(Outcome) if each == outcome), None)
    passed = _MARKS.get(outcome or "")
    if passed is not None:
        split = split or "teacher"
    causes = [cause.value, *[""] * (cause in _DEDUCED)] if cause else []
    wanted = Filter(among, split, step, task, state, causes, min, max, run.abandoned)
    total = run.queries.count(wanted)
    scans = bool(q) or cause in _DEDUCED or passed is not None
    ids = run.queries.ids(wanted, order, offset, _CANDIDATES if scans else PAGE)
    found: list[Json] = []
    searched = offset if ids else total
    for rollout in _in_batches(run, ids):
        searched += 1
        row = _row(run, rollout, q, cause)
        if row and passed in (None, row["passed"]):
            found.append(row)
        if len(found) == PAGE or time.monotonic() > deadline:
            break
    return {
        "rollouts": found,
        "searched": searched,
        "total": total,
        "among": among,
        "causes": list(Cause),
        "has_teacher": bool((run.config.get("warm_start") or {}).get("model")),
    }


def cards_page(run: Run, ids: Parsed[list[str]]) -> Json:
    """Rollouts that a list already shows, as they are now."""
    return {"rollouts": [card(run, run.queries.outline(each)) for each in _in_batches(run, ids)]}


def _in_batches(run: Run, ids: list[str]) -> Iterator[RolloutRecord]:
    for start in range(0, len(ids), _BATCH):
        yield from run.queries.rollouts(ids[start : start + _BATCH])


def _row(run: Run, rollout: RolloutRecord, phrase: str, cause: Cause | None) -> Json | None:
    match = _first_match(run, rollout, phrase) if phrase else None
    if phrase and not match:
        return None
    row = card(run, run.queries.outline(rollout))
    if cause in _DEDUCED and not (row["failure"] and row["failure"].cause is cause):
        return None
    return {**row, "match": match}


def _first_match(run: Run, rollout: RolloutRecord, phrase: str) -> Json | None:
    lowered = phrase.lower()
    for where, text in _texts(run, rollout, lowered):
        # `in` is much faster, but lowering a text can move the positions in it.
        if lowered in text.lower() and (found := re.search(re.escape(phrase), text, re.I)):
            at, end = found.span()
            before = "…" * (at > _CONTEXT) + text[:at][-_CONTEXT:]
            return {"where": where, "parts": [before, text[at:end], text[end : end + 3 * _CONTEXT]]}
    return None


def _texts(run: Run, rollout: RolloutRecord, lowered: str) -> Iterator[tuple[str, str]]:
    # A call is shown as `name(arguments)` on a line of its own, which is not how it is stored.
    if run.queries.may_mention(rollout.id, max(re.split(r"[()\n]", lowered), key=len)):
        for turn in run.queries.outline(rollout).turns:
            for message in [turn.reply, *turn.request["messages"]]:
                yield from ((message["role"], text) for text in texts_of(message))
    if rollout.failure:
        yield "error", rollout.failure.error
    if rollout.score_details:
        yield "judge", rollout.score_details.get("explanation", "")
    yield from (("task", text) for text in run.task(rollout).values())
    # Any short run of digits is somewhere in some id.
    if lowered in (rollout.id.lower(), rollout.id[:_SHORT_ID].lower()):
        yield "id", rollout.id
