"""Which of a conversation's replies may be learned. The others stay in it as history."""

from collections import Counter
from collections.abc import Iterator

from rftkit.chat.formats import has_malformed_call, split_results
from rftkit.chat.messages import content_text, parsed_arguments
from rftkit.chat.tool_results import reads_as_failure
from rftkit.records import Json

FAULTS = {
    "unfinished": "that are not known to be whole",
    "malformed": "with a malformed tool call",
    "not_offered": "that call a tool which was not offered",
    "failed": "whose tool call failed",
    "empty": "that are empty",
}
"""Why a reply is not learned: a code, and the words that follow a count of replies."""

Faults = Counter[str]

_WHOLE_ENDINGS = ("stop", "tool_calls")


def is_whole(completion: Json) -> bool:
    return completion["choices"][0].get("finish_reason") in _WHOLE_ENDINGS


def mask_faulty(messages: list[Json], tools: list[Json]) -> tuple[list[Json], Faults]:
    """The messages with a weight of 0 on each reply that has a fault, and a count of those."""
    masked, faults = list(messages), Faults()
    for at, message in enumerate(messages):
        is_learned = at and message["role"] == "assistant" and message.get("weight", 1)
        if is_learned and (fault := _fault_of(messages, at, tools)):
            masked[at] = {**message, "weight": 0}
            faults[fault] += 1
    return masked, faults


def failed_calls(messages: list[Json]) -> Iterator[str]:
    """What `calls_of` gives for each of these replies that a tool answered with an error."""
    for at, message in enumerate(messages):
        if message.get("tool_calls") and _has_failed(messages, at):
            yield from calls_of(message)


def calls_of(reply: Json) -> list[str]:
    """A name for each of a reply's calls, which the agent's later copy of the call has too."""
    return [
        repr((call.get("id"), call["function"]["name"], parsed_arguments(call["function"])))
        for call in reply.get("tool_calls") or ()
    ]


def describe_faults(faults: Faults) -> str:
    parts = [f"{faults[code]:,} {words}" for code, words in FAULTS.items() if faults[code]]
    return f"Replies that are not learned: {', '.join(parts)}." if parts else ""


def _fault_of(messages: list[Json], at: int, tools: list[Json]) -> str | None:
    reply = messages[at]
    names = [call["function"]["name"] for call in reply.get("tool_calls") or ()]
    if has_malformed_call(reply):
        return "malformed"
    if not all(_is_offered(name, messages[0], tools) for name in names):
        return "not_offered"
    if _has_failed(messages, at):
        return "failed"
    if not (names or content_text(reply).strip()):
        return "empty"
    return None


def _is_offered(name: str, first: Json, tools: list[Json]) -> bool:
    if tools:
        return any(tool["function"]["name"] == name for tool in tools)
    # Some agents describe their tools in the system prompt, as the gateway does for some models.
    return first["role"] == "system" and name in content_text(first)


def _has_failed(messages: list[Json], at: int) -> bool:
    """Whether any of the tools' results that follow this reply is an error."""
    for later in range(at + 1, len(messages)):
        if messages[later]["role"] == "assistant":
            break
        if any(map(reads_as_failure, split_results(messages[later])[0])):
            return True
    return False
