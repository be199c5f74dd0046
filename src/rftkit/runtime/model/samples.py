"""A model server's reply, with the token ids and logprobs that training needs."""

from dataclasses import dataclass, field

import msgspec

from rftkit.records import Json
from rftkit.runtime.apis.chat_request import FunctionCall
from rftkit.runtime.errors import UpstreamFailure

_NULL = msgspec.Raw(b"null")


class _Logprob(msgspec.Struct, gc=False):
    logprob: float


class _Logprobs(msgspec.Struct):
    content: list[_Logprob] | None = None


class _ToolCall(msgspec.Struct):
    id: str | None = None
    function: FunctionCall | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None
    stop_reason: str | int | msgspec.UnsetType | None = msgspec.UNSET
    logprobs: _Logprobs | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: msgspec.Raw = _NULL


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage | None = None
    prompt_token_ids: msgspec.Raw = _NULL
    rftkit_warnings: tuple[str, ...] = ()


_decode_reply = msgspec.json.Decoder(_Completion).decode


@dataclass(slots=True)
class Sample:
    """One reply of the model to `request`. `body` is the reply as the server sent it.

    `warnings` are how our own servers say that they honoured a request only in part. `usage_parts`
    are the counts that a provider's price depends on, such as `cached_tokens`.
    """

    request: Json
    content: str | None
    reasoning: str | None
    tool_calls: list[Json]
    finish_reason: str
    stop_reason: str | int | msgspec.UnsetType | None
    prompt_token_ids: msgspec.Raw
    prompt_tokens: int
    completion_tokens: int
    token_ids: list[int]
    logprobs: list[float]
    body: bytes
    warnings: tuple[str, ...] = ()
    usage_parts: dict[str, int] = field(default_factory=dict)


def parse_sample(request: Json, body: bytes) -> Sample:
    """Raises `UpstreamFailure` if the token data is missing, or its counts disagree."""
    try:
        reply = _decode_reply(body)
    except (ValueError, RecursionError) as error:
        raise _unusable(f"is not one chat completion ({error})") from None
    [choice], usage = reply.choices, reply.usage or _Usage()
    prompt_ids = (
        choice.prompt_token_ids if reply.prompt_token_ids == _NULL else reply.prompt_token_ids
    )
    prompt_tokens = _count_ids(bytes(prompt_ids))
    token_ids = choice.token_ids or []
    entries = (choice.logprobs and choice.logprobs.content) or []
    if not (prompt_tokens and token_ids and entries):
        fields = {"prompt_token_ids": prompt_tokens, "token_ids": token_ids, "logprobs": entries}
        missing = " and no ".join(f"`{name}`" for name, value in fields.items() if not value)
        raise _unusable(f"has no {missing}")
    for name, size, other, count in (
        ("token_ids", len(token_ids), "logprobs", len(entries)),
        ("token_ids", len(token_ids), "usage.completion_tokens", usage.completion_tokens),
        ("prompt_token_ids", prompt_tokens, "usage.prompt_tokens", usage.prompt_tokens),
    ):
        if count is not None and count != size:
            raise _unusable(f"has {size} `{name}`, but `{other}` counts {count}")
    message = choice.message
    return Sample(
        request=request,
        content=message.content,
        reasoning=message.reasoning or message.reasoning_content,
        tool_calls=msgspec.to_builtins(message.tool_calls) if message.tool_calls else [],
        finish_reason=_finish_reason(choice),
        stop_reason=choice.stop_reason,
        prompt_token_ids=prompt_ids,
        prompt_tokens=prompt_tokens,
        completion_tokens=len(token_ids),
        token_ids=token_ids,
        logprobs=[entry.logprob for entry in entries],
        body=body,
        warnings=reply.rftkit_warnings,
    )


def _count_ids(json: bytes) -> int:
    """The length of a JSON list of token ids, without decoding it. Anything else counts 0."""
    marks = json.translate(None, b"0123456789 \t\r\n")
    is_list = marks == b"[%b]" % (b"," * (len(marks) - 2))
    return len(marks) - 1 if is_list and json.strip(b"[] \t\r\n") else 0


def _finish_reason(choice: _Choice) -> str:
    if choice.finish_reason in ("abort", "error"):
        message = f"The model server broke off its reply ({choice.finish_reason})."
        raise UpstreamFailure(message, 502, retry=True)
    return "length" if choice.finish_reason == "length" else "stop"


def _unusable(problem: str) -> UpstreamFailure:
    return UpstreamFailure(
        f"The model server's reply {problem}, so it cannot be trained on. Use a server that "
        "honours `return_token_ids` and `logprobs`, such as a current vLLM.",
        502,
    )
