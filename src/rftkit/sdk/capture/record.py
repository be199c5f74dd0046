"""What is kept of one production call: its model calls, each in the form of its own API.

`rftkit.transcripts` translates them when they are read, so production does not pay for that.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rftkit.sdk.capture.storage import new_id

FORMAT = 1
MAX_BYTES = 32 << 20

Json = dict[str, Any]
Api = Literal["chat", "responses", "messages", "converse"]

# All that shapes a prompt. The rest of a request may hold credentials.
_REQUEST_FIELDS = (
    *("messages", "system", "tools", "functions", "toolConfig", "continue_final_message"),
    *("input", "instructions", "previous_response_id", "conversation", "prompt"),
    *("chat_template_kwargs", "reasoning_effort", "reasoning", "thinking", "model"),
)
# A tool that the provider runs, such as an MCP server, has credentials in its other fields.
_TOOL_FIELDS = (
    *("type", "name", "description", "function", "parameters", "strict"),
    *("input_schema", "input_examples", "output_schema"),
)
_MESSAGE_FIELDS = ("content", "tool_calls", "refusal", "reasoning", "reasoning_content")
_CUT_OFF = (
    *("length", "max_tokens", "model_context_window_exceeded", "incomplete", "failed"),
    *("content_filter", "content_filtered", "guardrail_intervened"),
)


@dataclass(frozen=True, slots=True)
class _ModelCall:
    api: Api
    request: str
    reply: Callable[[], Json | None]


class Capture:
    """A production call that is being captured. `problem` says why it cannot be saved, if so."""

    def __init__(self) -> None:
        self.id, self.started_at = new_id(), time.time()
        self.size, self.failed, self.problem = 0, False, ""
        self.calls: list[_ModelCall] = []

    def add(
        self,
        api: Api,
        request: Mapping[str, Any] | Callable[[], Mapping[str, Any]],
        reply: Callable[[], Json | None],
    ) -> None:
        """Note a model call. It never raises, not even if `request` is a function that does.

        The request is copied now. `reply` is called later, in another thread, for the API's whole
        response, and gives None while a stream is unfinished.
        """
        if self.problem:
            return
        try:
            text = snapshot(_prompt_fields(request() if callable(request) else request))
        except Exception as error:
            self.problem = f"a request cannot be read ({type(error).__name__})"
            return
        self.size += len(text)
        self.calls.append(_ModelCall(api, text, reply))
        if self.size > MAX_BYTES:
            self.calls, self.problem = [], f"its requests hold more than {MAX_BYTES >> 20} MiB"

    def note_failure(self, error: Exception) -> float | None:
        """Note that a model call raised. Send it again after the seconds returned, or else raise.

        Only in a rollout is a call ever sent again.
        """
        return None

    def finished_calls(self) -> Iterator[Json]:
        for call in list(self.calls):
            if (response := call.reply()) is not None:
                request = json.loads(call.request)
                yield {
                    "api": call.api,
                    "model": str(request.pop("model", "")),
                    "served_by": str(response.get("model") or ""),
                    "id": str(response.get("id") or ""),
                    "request": request,
                    **_reply_fields(call.api, response),
                }

    def record(self, calls: list[Json]) -> Json:
        """The content of its file. What a request repeats of the one before is written once."""
        requests: list[Json] = [{}, *(call["request"] for call in calls)]
        return {
            "rftkit_capture": FORMAT,
            "id": self.id,
            "started_at": self.started_at,
            "failed": self.failed,
            "calls": [call | _added(*requests[n : n + 2]) for n, call in enumerate(calls)],
        }


def whole_calls(record: Json) -> Iterator[Json]:
    """The model calls of a record, with what they repeat put back."""
    request: Json = {}
    for call in record["calls"]:
        own = call["request"]
        request = own | {name: request[name] + own[name] for name in call["extends"]}
        yield {**call, "request": request}


def snapshot(value: object) -> str:
    """JSON text, which the agent cannot change afterwards. Its messages may be pydantic models."""
    return json.dumps(value, default=_as_json)


def _as_json(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    return dict(value) if isinstance(value, Mapping) else f"<{type(value).__name__}>"


def _prompt_fields(request: Mapping[str, Any]) -> Json:
    request = {**request, **(request.get("extra_body") or {})}
    fields = {name: request[name] for name in _REQUEST_FIELDS if request.get(name) is not None}
    if isinstance(tools := fields.get("tools"), list | tuple):
        fields["tools"] = [{k: tool[k] for k in tool if k in _TOOL_FIELDS} for tool in tools]
    return fields


def _reply_fields(api: Api, response: Json) -> Json:
    """The reply as the messages that a next request would hold. Logprobs would spell it again."""
    if api == "chat":
        choice = response["choices"][0]
        kept = {name: v for name in _MESSAGE_FIELDS if (v := choice["message"].get(name))}
        reply, ending = [{"role": "assistant", **kept}], choice.get("finish_reason")
    elif api == "messages":
        reply = [{"role": "assistant", "content": response["content"]}]
        ending = response.get("stop_reason")
    elif api == "converse":
        reply, ending = [response["output"]["message"]], response.get("stopReason")
    else:
        reply, ending = response["output"], response.get("status")
    return {"reply": reply, "cut_off": ending in _CUT_OFF}


def _added(before: Json, request: Json) -> Json:
    extended = [
        name
        for name, old in before.items()
        if isinstance(old, list | str)
        and isinstance(request.get(name), type(old))
        and request[name][: len(old)] == old
    ]
    added = {name: request[name][len(before[name]) :] for name in extended}
    return {"request": request | added, "extends": extended}
