"""Fixes for the orders of roles that a chat template would refuse or drop.

Providers take roles in any order, and templates do not. Which fixes a template needs is found by
trying it. `export/templates/role_fixes.jinja` makes the same fixes in an exported template.
"""

from collections.abc import Collection
from itertools import pairwise
from typing import Any

from rftkit.records import Json

SYSTEM = "system"  # A system message becomes a user's.
LATE_SYSTEM = "late system"  # So does one that follows another role's message.
ASSISTANT_FIRST = "assistant first"  # An empty user message goes before an assistant's greeting.
# The others name two roles, whose neighbouring messages are merged into one.

_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": "{}"}}
_PROBE_ROLES = {
    SYSTEM: "system user",
    LATE_SYSTEM: "system user assistant system user",
    ASSISTANT_FIRST: "assistant user",
    "system system": "system system user",
    "user user": "user user",
    "assistant assistant": "user assistant assistant user",
    "tool user": "user caller tool user",
}
ALL_FIXES = tuple(_PROBE_ROLES)


def probes(fix: str) -> list[list[Json]]:
    """A conversation that calls for `fix`, then copies of it that each differ in one message."""
    roles = _PROBE_ROLES[fix].split()
    texts = [index for index, role in enumerate(roles) if role != "caller"]
    return [
        [_probe_message(role, "b" if index == changed else "a") for index, role in enumerate(roles)]
        for changed in (None, *texts)
    ]


def is_needed(prompts: list[Any]) -> bool:
    """Whether the template refused (None) or dropped a message, from the prompts of `probes`."""
    whole, *changed = prompts
    return whole is None or whole in changed


def worth_trying(messages: list[Json]) -> Collection[str]:
    """The fixes that might change these messages. One fix can call for another."""
    roles = [message["role"] for message in messages]
    has_system = roles[0] == "system"
    irregular = roles[has_system : has_system + 1] == ["assistant"] or any(
        second == "system" or f"{first} {second}" in _PROBE_ROLES
        for first, second in pairwise(roles)
    )
    return ALL_FIXES if irregular else (SYSTEM,) * has_system


def apply(messages: list[Json], fixes: Collection[str]) -> list[Json]:
    """The same conversation after `fixes`. Contents must be text."""
    if not fixes:
        return messages
    result: list[Json] = []
    for message in messages:
        role, last = message["role"], result[-1]["role"] if result else None
        is_late = last not in (None, "system")
        has_spoken = any(earlier["role"] != "system" for earlier in result)
        if role == "system" and (SYSTEM in fixes or (is_late and LATE_SYSTEM in fixes)):
            role = "user"
        if role == "assistant" and ASSISTANT_FIRST in fixes and not has_spoken:
            result.append({"role": "user", "content": ""})
        elif f"{last} {role}" in fixes:
            result[-1] = _merged(result[-1], message)
            continue
        result.append({**message, "role": role})
    return result


def _merged(first: Json, second: Json) -> Json:
    content = "\n\n".join(filter(None, [first["content"], second["content"]]))
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    return {**second, **first, "content": content} | ({"tool_calls": calls} if calls else {})


def _probe_message(role: str, text: str) -> Json:
    if role == "caller":
        return {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    call_id = {"tool_call_id": _CALL["id"]} if role == "tool" else {}
    return {"role": role, "content": text, **call_id}
