"""Turns one trace's calls into transcripts, as a captured call's are."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from rftkit.chat.messages import content_text
from rftkit.records import Json, Transcript
from rftkit.transcripts.calls import finish_reason
from rftkit.transcripts.formats import why_nothing_is_left
from rftkit.transcripts.logs.exchanges import Exchange, what_it_says
from rftkit.transcripts.logs.spool import Spooled, Trace
from rftkit.transcripts.replies import Faults, calls_of
from rftkit.transcripts.rollouts import from_calls
from rftkit.transcripts.spellings.requests import chat_tools

_PART_OF_HISTORY = "the log has only the end of its history, as the provider kept the rest"
_NO_TOOLS = (
    "it calls tools, and the log does not have their definitions. Save those as a JSON list in the "
    "log's folder, and name the folder as the source"
)
_MOST_OVERLAPPING = 50

Lookup = Callable[[str], Spooled | None]
"""Finds the call that gave the response with an id."""


def from_trace(
    trace: Trace, reward: float | None, lookup: Lookup, faults: Faults
) -> list[Transcript]:
    """Raises `ValueError` with the reason, if nothing in it can be learned."""
    if trace.spoiled:
        raise ValueError(trace.spoiled)
    whole = [replace(call, exchange=_with_history(call.exchange, lookup)) for call in trace.calls]
    # Some logs have no times, or only whole seconds.
    whole.sort(key=lambda call: (call.started or 0, len(call.exchange.history)))
    exchanges = [call.exchange for call in _each_once(whole)]
    if _lacks_a_question(exchanges):
        raise ValueError(_PART_OF_HISTORY)
    if trace.tools:
        tools = chat_tools({"tools": trace.tools})["tools"]
        exchanges = [
            each if each.fields["tools"] else replace(each, fields=each.fields | {"tools": tools})
            for each in exchanges
        ]
    calls = [call for each in exchanges for call in _chat_calls(each, exchanges)]
    first = whole[0]
    own = Faults()
    found = from_calls(first.name, calls, reward, own)
    faults.update(own)
    if own["not_offered"] and not any(each.fields["tools"] for each in exchanges):
        # Its other replies would be learned after a prompt that the agent never sends.
        raise ValueError(_NO_TOOLS)
    if not found:
        raise ValueError(why_nothing_is_left(own))
    return [replace(each, source=first.place, captured_at=first.started) for each in found]


def _each_once(calls: list[Spooled]) -> list[Spooled]:
    """Where a framework and its client are both traced, the client's span is the truer one."""
    parents = {call.parent for call in calls if call.parent}
    inner = [call for call in calls if call.id not in parents] or calls
    return [
        call
        for at, call in enumerate(inner)
        if not any(_holds(call, later) for later in inner[at + 1 : at + 1 + _MOST_OVERLAPPING])
    ]


def _holds(outer: Spooled, inner: Spooled) -> bool:
    if not (outer.ended and inner.started and inner.started < outer.ended):
        return False
    return _last_words(outer.exchange) == _last_words(inner.exchange)


def _last_words(exchange: Exchange) -> list[object]:
    return what_it_says([*exchange.history[-1:], *exchange.replies])


def _with_history(exchange: Exchange, lookup: Lookup) -> Exchange:
    """The exchange, with what a `previous_response_id` stands for put back."""
    start = exchange.history[: exchange.instructed]
    rest = exchange.history[exchange.instructed :]
    previous = exchange.previous
    seen = set()
    while previous:
        call = lookup(previous)
        if call is None or previous in seen:
            raise ValueError("it goes on from a `previous_response_id` that is not in the source")
        seen.add(previous)
        earlier = call.exchange
        rest = [*earlier.history[earlier.instructed :], *earlier.replies, *rest]
        previous = earlier.previous
    history = [*start, *rest]
    if not history or _opening(history).get("role") == "tool" or history[0].get("tool_calls"):
        raise ValueError(_PART_OF_HISTORY)
    return replace(exchange, history=history)


def _lacks_a_question(exchanges: list[Exchange]) -> bool:
    """Whether a history begins with tool calls that the model made in answer to a user."""
    asked = [each for each in exchanges if _opening(each.history).get("role") == "user"]
    answers = {call for each in asked for call in calls_of(each.replies[0])}
    return any(answers.intersection(calls_of(_opening(each.history))) for each in exchanges)


def _opening(history: list[Json]) -> Json:
    return next((message for message in history if message["role"] != "system"), {})


def _chat_calls(exchange: Exchange, exchanges: list[Exchange]) -> Iterator[tuple[Json, Json]]:
    """A chat request and its completion for each of its replies."""
    history = list(exchange.history)
    last = max(at for at, each in enumerate(exchange.replies) if each["role"] == "assistant")
    for at, message in enumerate(exchange.replies):
        if message["role"] == "assistant":
            message = _with_its_calls(message, history, exchanges)
            ending = exchange.ending if at == last else "stop"
            choice = {"message": message, "finish_reason": finish_reason(ending, message)}
            usage = exchange.usage if at == last else None
            completion = {"model": exchange.served, "choices": [choice], "usage": usage}
            yield {**exchange.fields, "messages": list(history)}, completion
        history.append(message)


def _with_its_calls(reply: Json, history: list[Json], exchanges: list[Exchange]) -> Json:
    """Some instrumentation logs only a reply's text. The next request has its calls too."""
    if reply.get("tool_calls"):
        return reply
    at = len(history)
    for later in exchanges:
        copy = later.history[at] if len(later.history) > at else {}
        is_same = copy.get("tool_calls") and content_text(copy) == content_text(reply)
        if is_same and later.history[:at] == history:
            return copy
    return reply
