"""The earlier conversations that a Responses call can name in `previous_response_id`."""

from collections import OrderedDict

import msgspec

from rftkit.records import Json
from rftkit.runtime.apis.chat_request import ChatRequest
from rftkit.runtime.errors import ApiError
from rftkit.runtime.rollouts.live_rollout import LiveRollout
from rftkit.store.rollouts import Recorder
from rftkit_adapters import _chat_parts

KEPT_BYTES = 64 << 20


def continue_from_turn(request: ChatRequest, live: LiveRollout, recorder: Recorder) -> None:
    """Put the conversation of the rollout's turn that `request` names in front of its input."""
    if request.previous_id is None:
        return
    number = live.number_of(request.previous_id)
    stored = recorder.conversation(live.id, number) if number else None
    if stored is None or stored.conversation is None:
        raise _not_found(request, "this rollout received")
    request.continue_from(_with_reply(stored.conversation, stored.response))


class RecentConversations:
    """The conversations most recently used, up to `KEPT_BYTES`, for a server that has no store."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, bytes] = OrderedDict()
        self._size = 0

    def add(self, request: ChatRequest, completion: Json) -> None:
        if request.conversation is None:
            return
        text = msgspec.json.encode(_with_reply(request.conversation, completion))
        self._kept[completion["id"]] = text
        self._size += len(text)
        while self._size > KEPT_BYTES:
            self._size -= len(self._kept.popitem(last=False)[1])

    def continue_from(self, request: ChatRequest) -> None:
        if request.previous_id is None:
            return
        if request.previous_id not in self._kept:
            raise _not_found(
                request, f"is in the last {KEPT_BYTES >> 20} MiB that this server sent"
            )
        self._kept.move_to_end(request.previous_id)
        request.continue_from(msgspec.json.decode(self._kept[request.previous_id]))


def _with_reply(conversation: list[Json], completion: Json) -> list[Json]:
    """`conversation` and its reply, as if the agent had sent both back."""
    reply = completion["choices"][0]["message"]
    calls, reasoning = reply.get("tool_calls", []), reply.get("reasoning")
    return [*conversation, _chat_parts.assistant(reply["content"] or "", calls, reasoning)]


def _not_found(request: ChatRequest, which: str) -> ApiError:
    return ApiError(
        f"`previous_response_id` must name a Responses reply that {which}, made without "
        f"`store: false`. Otherwise send the whole history as `input`. It is {request.previous_id}",
        param="previous_response_id",
        code="previous_response_not_found",
    )
