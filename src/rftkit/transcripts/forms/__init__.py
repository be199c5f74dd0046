"""The forms that a row may have. Each is a module here, and a line in `FORMS`."""

from collections.abc import Iterable
from typing import Protocol

from rftkit.records import Json
from rftkit.transcripts.forms import (
    batches,
    bedrock,
    chat,
    completion,
    definitions,
    export,
    langfuse,
    langsmith,
    litellm,
    otlp,
    pages,
    pairs,
    phoenix,
    sharegpt,
)
from rftkit.transcripts.forms.items import Item


class Form(Protocol):
    """What each form's module provides. `read` raises `ValueError` with a bad row's reason."""

    @property
    def NAME(self) -> str: ...

    def recognises(self, row: Json) -> bool: ...

    def read(self, row: Json) -> Iterable[Item]: ...


# A row has the first form that recognises it. A row with `messages` may have any other field.
FORMS: tuple[Form, ...] = (
    litellm,
    chat,
    export,
    otlp,
    phoenix,
    bedrock,
    langfuse,
    langsmith,
    pairs,
    sharegpt,
    completion,
    batches,
    pages,
    definitions,
)


def form_of(row: Json) -> Form | None:
    return next((form for form in FORMS if form.recognises(row)), None)
