"""Phoenix's annotations, as its API lists them and as its client's data frames hold them."""

from collections.abc import Iterator

from rftkit.records import Json
from rftkit.transcripts.forms.attributes import nested
from rftkit.transcripts.forms.items import Item, LoggedScore
from rftkit.transcripts.spellings.values import as_text, first_of, object_in, seconds_of

NAME = "Phoenix's annotations"

_COLUMNS = ("eval", "trace_eval", "session_eval", "annotation")


def recognises(row: Json) -> bool:
    return bool(row.get("annotator_kind"))


def read(row: Json) -> Iterator[Item]:
    yield LoggedScore(
        as_text(first_of(row, "span_id", "context.span_id", "trace_id", "session_id")),
        as_text(first_of(row, "annotation_name", "name")),
        _value(nested(row, "result")),
        seconds_of(row.get("updated_at")),
        as_text(first_of(row, "identifier", "user_id")),
    )


def in_columns(span: Json, trace: str, id_: str) -> Iterator[LoggedScore]:
    """Those in a span's own row, such as Arize's `eval.NAME.score`."""
    for prefix in _COLUMNS:
        for name, result in object_in(nested(span, prefix)).items():
            if (value := _value(result)) is not None:
                yield LoggedScore(trace, name, value, part=id_)


def _value(result: object) -> object:
    return first_of(object_in(result), "score", "label")
