"""A whole conversation as `messages`: OpenAI's fine-tuning format, Anthropic's or Converse."""

from collections.abc import Iterator

from rftkit.records import Json
from rftkit.transcripts.forms import completion, pairs
from rftkit.transcripts.forms.items import Conversation, Item
from rftkit.transcripts.spellings.messages import are_messages, awaits_reply
from rftkit.transcripts.spellings.values import decoded

NAME = "Chat messages"

_LISTS = ("conversation", "conversations", "chat", "dialog", "dialogue")


def recognises(row: Json) -> bool:
    return _list_of(row) is not None and not pairs.recognises(row)


def read(row: Json) -> Iterator[Item]:
    name = _list_of(row)
    rest = {key: value for key, value in row.items() if key not in (name, "messages")}
    messages = decoded(row[str(name)])
    if row.get("chosen") and are_messages(messages) and awaits_reply(messages):
        yield from completion.read({**rest, "prompt": messages})
    else:
        yield Conversation({**rest, "messages": row[str(name)]})


def _list_of(row: Json) -> str | None:
    if row.get("messages") is not None:
        return "messages"
    return next((name for name in _LISTS if are_messages(decoded(row.get(name)))), None)
