"""A whole conversation as `messages`: OpenAI's fine-tuning format, Anthropic's or Converse."""

from collections.abc import Iterator

from rftkit.records import Json
from rftkit.transcripts.forms.items import Conversation, Item
from rftkit.transcripts.spellings.messages import are_messages
from rftkit.transcripts.spellings.values import decoded

NAME = "Chat messages"

_LISTS = ("conversation", "conversations", "chat", "dialog", "dialogue")


def recognises(row: Json) -> bool:
    return _list_of(row) is not None


def read(row: Json) -> Iterator[Item]:
    name = _list_of(row)
    yield Conversation({"messages" if key == name else key: row[key] for key in row})


def _list_of(row: Json) -> str | None:
    if row.get("messages") is not None:
        return "messages"
    return next((name for name in _LISTS if are_messages(decoded(row.get(name)))), None)
