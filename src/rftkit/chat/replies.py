"""The tokens with which a model would have written a given reply, for supervised training."""

from collections.abc import Collection

from rftkit.chat.formats import BadRequest
from rftkit.chat.messages import content_text
from rftkit.chat.templates import ChatTemplate, common_length
from rftkit.records import Json, SupervisedTurn

_USER = {"role": "user", "content": "u"}
_MARK = {"role": "assistant", "content": "\u2603"}
# Enough characters to hold the markers that end a prompt.
_TAIL = 100
_WELL_WITHIN = 0.9


def turn_tokens(
    template: ChatTemplate, turn: SupervisedTurn, end_tokens: Collection[int]
) -> tuple[list[int], list[int]]:
    """The prompt that the turn's request is served under, and its reply up to the end of the turn.

    Each turn is rendered apart, since a template may rewrite the earlier ones, as when it strips
    old thinking. Raises `BadRequest` if the reply would not be read back as it was meant.
    """
    start = template.source(turn.messages, turn.tools, turn.variables, for_reply=True)
    prompt = template.encode(start)
    return prompt, _reply_tokens(template, turn, start, prompt, end_tokens)


def _reply_tokens(
    template: ChatTemplate,
    turn: SupervisedTurn,
    start: str,
    prompt: list[int],
    end_tokens: Collection[int],
) -> list[int]:
    """Only the end of `prompt` matters, which shows whether a thought has begun."""
    written = _written(template, turn, start, prompt)
    ends = [at for at, token in enumerate(written) if token in end_tokens]
    if not ends:
        written.append(_next_end(template, turn, end_tokens))
    elif template.text(written[ends[0] + 1 :]).strip():
        raise BadRequest("A reply holds the token that ends the model's turn")
    else:
        del written[ends[0] + 1 :]
    _require_read_back(template, turn, prompt, written)
    return written


def is_well_within(
    template: ChatTemplate, turn: SupervisedTurn, end_tokens: Collection[int], window: int
) -> bool:
    """Whether the turn clearly fits in the window. It raises as `turn_tokens` does.

    It does not tokenise the whole prompt, which is most of the time that a turn takes.
    """
    start = template.source(turn.messages, turn.tools, turn.variables, for_reply=True)
    reply = _reply_tokens(template, turn, start, template.encode(start[-_TAIL:]), end_tokens)
    return template.rough_length(start) + len(reply) < _WELL_WITHIN * window


def _written(
    template: ChatTemplate, turn: SupervisedTurn, start: str, prompt: list[int]
) -> list[int]:
    """What the template adds for the reply, tokenised apart from the prompt, as it is sampled."""
    thought = template.thought_after(prompt)
    plain = {key: value for key, value in turn.reply.items() if not key.startswith("reasoning")}
    whole = _with(template, turn, plain if thought == "ruled out" else turn.reply)
    if whole.startswith(start):
        return template.encode(whole[len(start) :])
    # This template writes history unlike a prompt, so the reply starts where another one would.
    ours, other = (template.encode(_with(template, turn, each)) for each in (plain, _MARK))
    written = ours[common_length(ours, other) :]
    if thought == "begun" and (thinking := template.format.thinking):
        return template.encode(f"{turn.reply.get('reasoning', '')}\n{thinking.close}\n") + written
    return written


def _next_end(template: ChatTemplate, turn: SupervisedTurn, end_tokens: Collection[int]) -> int:
    """For a template in which the start of the next message is what ends a turn, as in GLM."""
    after: Json = _USER
    if calls := turn.reply.get("tool_calls"):
        after = {"role": "tool", "content": "r", "tool_call_id": calls[0]["id"]}
    longer = template.encode(_with(template, turn, turn.reply, after))
    ends = (token for token in reversed(longer) if token in end_tokens)
    return next(ends, min(end_tokens))


def _require_read_back(
    template: ChatTemplate, turn: SupervisedTurn, prompt: list[int], written: list[int]
) -> None:
    read = template.parse(prompt, template.text(written[:-1]), turn.tools)
    meant = [call["function"]["name"] for call in turn.reply.get("tool_calls") or ()]
    if meant and turn.tools:
        is_whole = meant == [call["function"]["name"] for call in read.calls]
    else:
        is_whole = bool(read.content or read.calls) or not (
            meant or content_text(turn.reply).strip()
        )
    if not is_whole:
        raise BadRequest("The model's chat template does not write a reply so that it reads back")


def _with(template: ChatTemplate, turn: SupervisedTurn, *more: Json) -> str:
    return template.source([*turn.messages, *more], turn.tools, turn.variables, for_reply=False)
