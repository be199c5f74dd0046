"""LangSmith's runs and feedback, as its client lists them and its bulk export writes them."""

from collections.abc import Iterator

from rftkit.records import Json
from rftkit.transcripts.forms.items import (
    FAILED_CALL,
    OTHER_SPAN,
    Alias,
    FailedTrace,
    Item,
    LoggedCall,
    LoggedScore,
)
from rftkit.transcripts.spellings.values import (
    as_text,
    first_of,
    list_in,
    object_in,
    seconds_of,
    without_nulls,
)

NAME = "LangSmith"


def recognises(row: Json) -> bool:
    return "run_type" in row or {"run_id", "key"} <= row.keys()


def read(row: Json) -> Iterator[Item]:
    if "run_type" in row:
        yield from _run(row, "")
        return
    run = as_text(row["run_id"])
    time = seconds_of(first_of(row, "modified_at", "created_at"))
    value = first_of(row, "score", "value")
    target = as_text(first_of(row, "trace_id", "run_id", "feedback_thread_id"))
    yield LoggedScore(target, as_text(row["key"]), value, time, run)


def _run(run: Json, outer_trace: str) -> Iterator[Item]:
    id_ = as_text(run.get("id"))
    parent = as_text(run.get("parent_run_id"))
    trace = as_text(run.get("trace_id")) or outer_trace or parent or id_
    for name, counted in object_in(run.get("feedback_stats")).items():
        if isinstance(counted, dict) and counted.get("avg") is None:
            yield from (
                LoggedScore(trace, name, word, part=word) for word in counted.get("values") or ()
            )
        else:
            value = counted["avg"] if isinstance(counted, dict) else counted
            yield LoggedScore(trace, name, value, part=id_)
    error = run.get("error") or run.get("status") == "error"
    if error and id_ == trace:
        yield FailedTrace(trace)
    if run["run_type"] not in ("llm", "chat_model"):
        yield Alias(id_, trace)
        yield OTHER_SPAN
    elif error:
        yield FAILED_CALL
    else:
        yield _call(run, id_, trace, parent)
    for child in list_in(run.get("child_runs")):
        yield from _run(child, trace)


def _call(run: Json, id_: str, trace: str, parent: str) -> LoggedCall:
    extra = object_in(run.get("extra"))
    metadata = object_in(extra.get("metadata"))
    settings = {"model": metadata.get("ls_model_name"), "max_tokens": metadata.get("ls_max_tokens")}
    settings |= without_nulls(object_in(extra.get("invocation_params")))
    return LoggedCall(
        run.get("inputs"),
        run.get("outputs"),
        id=id_,
        trace=trace,
        parent=parent,
        session=as_text(first_of(metadata, "thread_id", "session_id", "conversation_id")),
        started=seconds_of(run.get("start_time")),
        ended=seconds_of(run.get("end_time")),
        settings=settings,
        usage=metadata.get("usage_metadata") or run,
    )
