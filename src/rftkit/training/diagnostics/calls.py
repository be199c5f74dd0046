"""Who is being trained: the kinds of call that reach the policy in `check`, and the tools run."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from rftkit.chat.messages import content_text
from rftkit.console import one_line
from rftkit.records import Turn
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.options import RequestOptions

_PROMPT_CHARS, _NAME_CHARS = 60, 100
_KINDS_SHOWN = 8
_POLICY = "the policy"


@dataclass(frozen=True, slots=True)
class CallKind:
    """The calls that asked for one model, with system prompts that begin alike."""

    model: str
    system_prompt: str
    calls: int


@dataclass(frozen=True, slots=True)
class ToolUse:
    """How often the policy `called` a tool, and how often the agent sent back a result."""

    name: str
    offered: bool
    called: int
    ran: int


@dataclass(frozen=True)
class CallLog(RequestOptions):
    """Request options that also note each call as the agent sent it.

    A stored turn would not do: it has the policy's name, and may have the tools in its prompt.
    `policy_names` count as one model, since the policy's name changes with each update.
    """

    policy_names: set[str] = field(default_factory=lambda: {"default"})
    _kinds: Counter[tuple[str, str]] = field(default_factory=Counter)
    _offered: dict[str, None] = field(default_factory=dict)
    _answered: set[str] = field(default_factory=set)

    @classmethod
    def over(cls, options: RequestOptions) -> "CallLog":
        return cls(**{each.name: getattr(options, each.name) for each in fields(options)})

    def parse(self, *arguments: Any, **options: Any) -> ChatRequest:
        request = super().parse(*arguments, **options)
        system = next((content_text(m) for m in request.messages if m["role"] == "system"), "")
        start = " ".join(system[: 10 * _PROMPT_CHARS].split())
        start = start[:_PROMPT_CHARS] + "..." * (len(start) > _PROMPT_CHARS)
        model = _POLICY if request.model in self.policy_names else request.model[:_NAME_CHARS]
        self._kinds[model, start] += 1
        self._offered.update(
            {t["function"]["name"]: None for t in request.options.get("tools", ())}
        )
        self._answered.update(
            str(m["tool_call_id"]) for m in request.messages if "tool_call_id" in m
        )
        return request

    def kinds(self) -> list[CallKind]:
        return [CallKind(*kind, calls) for kind, calls in self._kinds.most_common()]

    def tools(self, turns: list[Turn]) -> list[ToolUse]:
        """Each tool that was offered or called. Only the policy's calls count, not a prompt's."""
        calls = [call for turn in turns for call in turn.reply.get("tool_calls") or ()]
        called = Counter(call["function"]["name"] for call in calls)
        ran = Counter(call["function"]["name"] for call in calls if call["id"] in self._answered)
        return [
            # An agent's reply to a tool that it lacks is an error, and no run.
            ToolUse(name, offered := name in self._offered, called[name], ran[name] * offered)
            for name in dict.fromkeys([*dict(ran.most_common()), *self._offered, *called])
        ]


def several_models(kinds: list[CallKind]) -> list[str]:
    """A warning if the calls ask for more than one model, since the policy plays them all."""
    models = list(dict.fromkeys(kind.model for kind in kinds))
    if len(models) < 2:
        return []
    named = one_line(", ".join(models[:_KINDS_SHOWN]))
    return [
        f"The calls ask for {len(models)} models ({named}), and the "
        "policy answers and is trained on them all. If one is a simulated user, a judge or a "
        "helper, put its calls inside `with rftkit.untrained():`, or in a command give its client "
        "a URL and a key of its own."
    ]


def describe_calls(kinds: list[CallKind]) -> list[str]:
    lines = [
        f"{kind.calls} for {kind.model}, "
        + (f'"{kind.system_prompt}"' if kind.system_prompt else "with no system prompt")
        for kind in kinds[:_KINDS_SHOWN]
    ]
    if rest := kinds[_KINDS_SHOWN:]:
        lines.append(f"{sum(kind.calls for kind in rest)} more, of {len(rest)} other kinds")
    return list(map(one_line, lines))


def describe_tools(tools: list[ToolUse]) -> list[str]:
    lines = [
        f"{tool.name} ran {tool.ran} time{'s' * (tool.ran != 1)}"
        + f", of {tool.called} called" * (tool.called != tool.ran)
        for tool in tools
        if tool.offered and tool.called
    ]
    for title, names in (
        ("never called", [tool.name for tool in tools if not tool.called]),
        ("called but not offered", [tool.name for tool in tools if not tool.offered]),
    ):
        lines += [textwrap.shorten(f"{title}: {', '.join(names)}", 300)] * bool(names)
    return list(map(one_line, lines))
