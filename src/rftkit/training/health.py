"""What a batch's model calls show about its health, as counts with examples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rftkit import hermes
from rftkit.store import Turn

_EXAMPLES, _EXAMPLE_CHARS = 2, 160


@dataclass(frozen=True, slots=True)
class Share:
    """The turns that have some fault, out of `total` that could have had it."""

    faulty: list[Turn]
    total: int

    @property
    def rate(self) -> float:
        return len(self.faulty) / self.total if self.total else 0.0

    def examples(self) -> str:
        texts = dict.fromkeys(_ending(turn.reply.get("content") or "") for turn in self.faulty)
        return " and ".join(map(repr, list(texts)[:_EXAMPLES]))


def truncated(turns: Sequence[Turn]) -> Share:
    cut = [turn for turn in turns if turn.finish_reason == "length"]
    return Share(cut, len(turns))


def malformed(turns: Iterable[Turn]) -> Share:
    """Out of the replies that tried to call a tool."""
    broken, whole = [], 0
    for turn in turns:
        if hermes.has_malformed_call(turn.reply):
            broken.append(turn)
        elif turn.reply.get("tool_calls"):
            whole += 1
    return Share(broken, len(broken) + whole)


def offers_tools(turn: Turn) -> bool:
    """In the request's own field, or written into its system message."""
    first = turn.request["messages"][0]
    return bool(turn.request.get("tools")) or "<tools>" in str(first.get("content"))


def has_tool_result(turn: Turn) -> bool:
    return any(
        message["role"] == "tool" or str(message.get("content")).startswith("<tool_response>")
        for message in turn.request["messages"]
    )


def _ending(text: str) -> str:
    return text if len(text) <= _EXAMPLE_CHARS else f"...{text[-_EXAMPLE_CHARS:]}"
