"""Notes a LangChain model's production calls for capture, through its callbacks."""

from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.outputs import LLMResult
from langchain_core.utils.function_calling import convert_to_openai_tool

from rftkit import Capture
from rftkit_adapters import _fields, _sending, _streams
from rftkit_adapters._request_reader import Json

_ENDINGS = (*_streams.ENDING_FIELDS, "status")
_MODELS = ("model_name", "model", "model_id")
# What a provider's reply holds beside its text. Its calls are also in `tool_calls`.
_NOT_CONTENT = ("thinking", "redacted_thinking", "reasoning", "reasoning_content", "function_call")


class CaptureHandler(BaseCallbackHandler):
    """LangChain calls it for whole and streamed replies alike, in any provider's own terms.

    `settings` gives the model's name, and the fields that it adds to each request.
    """

    run_inline = True

    def __init__(self, capture: Capture, settings: Callable[[], Json]) -> None:
        self._capture = capture
        self._settings = settings
        self._streams: dict[UUID, _sending.Stream] = {}

    def on_chat_model_start(
        self, serialized: Json, messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        def request() -> Mapping[str, Any]:
            chat = list(map(_as_chat, messages[0]))
            return _fields.with_schema(self._settings() | _call_fields(kwargs) | {"messages": chat})

        sending = _sending.attempt(self._capture)
        self._streams[run_id] = sending.note_stream("chat", request, _completion)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **kwargs: Any) -> None:
        message = getattr(kwargs.get("chunk"), "message", None)
        if isinstance(message, AIMessageChunk) and run_id in self._streams:
            self._streams[run_id].keep(message)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        generation: Any = response.generations[0][0]
        if stream := self._streams.pop(run_id, None):
            stream.keep(generation.model_copy(update={"message": generation.message.model_copy()}))
            stream.end()

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if stream := self._streams.pop(run_id, None):
            stream.end()


def _call_fields(callback_arguments: Json) -> Json:
    """The fields of this one call, such as those of `bind_tools`, under OpenAI's names."""
    given = callback_arguments.get("invocation_params") or {}
    fields = _fields.flattened(_fields.request_fields(given, warn=False))
    fields["tools"] = [convert_to_openai_tool(tool) for tool in given.get("tools") or ()] or None
    choice = fields.get("tool_choice")
    # Some models take LangChain's own spellings as they are.
    if choice in ("any", True):
        fields["tool_choice"] = "required"
    elif isinstance(choice, str) and choice not in ("auto", "none", "required"):
        fields["tool_choice"] = {"type": "function", "function": {"name": choice}}
    structured = (callback_arguments.get("options") or {}).get("ls_structured_output_format") or {}
    if structured.get("schema") and not (fields["tools"] or "response_format" in fields):
        # Each other provider has its own name for the field.
        schema = {"name": "output", "schema": structured["schema"]}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return fields


def _as_chat(message: BaseMessage) -> Json:
    if isinstance(blocks := message.content, list):
        kept = [b for b in blocks if isinstance(b, str) or _is_content(b)]
        message = message.model_copy(update={"content": kept})
    chat: Json = convert_to_openai_messages([message])[0]
    if chat["role"] == "tool":
        chat.pop("name", None)  # `ChatOpenAI`, which asks the policy, sends none.
        if getattr(message, "status", None) == "error":
            chat["is_error"] = True
    return chat


def _is_content(block: Json) -> bool:
    return block.get("type") not in (*_NOT_CONTENT, "tool_use") and "cachePoint" not in block


def _completion(pieces: list[Any]) -> Json:
    """From a stream's chunks, if it was one, and then the whole generation, if it came."""
    chunks = [piece for piece in pieces if isinstance(piece, AIMessageChunk)]
    joined = add_ai_message_chunks(*chunks) if chunks else None
    reply: Any = getattr(pieces[-1], "message", joined)
    # LangChain joins what a server repeats in its chunks into one text, such as "stopstop".
    accounts = [chunk.response_metadata for chunk in reversed(chunks)]
    accounts += [reply.response_metadata, getattr(pieces[-1], "generation_info", None) or {}]
    message = _as_chat(reply)
    if broken := _broken_calls(joined or reply):
        ids = {call["id"] for call in broken}
        kept = [call for call in message.get("tool_calls") or () if call["id"] not in ids]
        message["tool_calls"] = kept + broken
    return {
        "id": _first(accounts, "id"),
        "model": _first(accounts, *_MODELS),
        "trace": _first(accounts, "trace"),
        "usage": getattr(reply, "usage_metadata", None),
        "choices": [{"message": message, "finish_reason": _first(accounts, *_ENDINGS)}],
    }


def _first(accounts: list[Json], *names: str) -> Any:
    return next((each[name] for each in accounts for name in names if each.get(name)), None)


def _broken_calls(reply: Any) -> list[Json]:
    """LangChain sets these aside, or in a stream guesses how their arguments would have ended."""
    calls = getattr(reply, "tool_call_chunks", None) or getattr(reply, "invalid_tool_calls", ())
    return [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"] or "", "arguments": call["args"] or ""},
        }
        for call in calls
        if not call["name"] or _streams.parsed_object(call["args"] or "{}") is None
    ]
