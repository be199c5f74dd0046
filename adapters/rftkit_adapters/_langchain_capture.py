"""Notes a LangChain model's production calls for capture, through its callbacks."""

from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import BaseMessage, convert_to_openai_messages
from langchain_core.outputs import LLMResult
from langchain_core.utils.function_calling import convert_to_openai_tool

from rftkit import Capture
from rftkit_adapters._request_reader import Json

_ENDINGS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "status")
# What a provider's reply holds beside its text. Its calls are also in `tool_calls`.
_NOT_CONTENT = ("thinking", "redacted_thinking", "reasoning", "reasoning_content", "function_call")


class CaptureHandler(BaseCallbackHandler):
    """LangChain calls it for whole and streamed replies alike, in any provider's own terms."""

    run_inline = True

    def __init__(self, capture: Capture, model: object) -> None:
        self._capture, self._model = capture, model
        self._replies: dict[UUID, BaseMessage] = {}

    def on_chat_model_start(
        self, serialized: Json, messages: list[list[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        def request() -> Json:
            settings = kwargs.get("invocation_params") or {}
            tools = [convert_to_openai_tool(tool) for tool in settings.get("tools") or ()]
            chat = list(map(_as_chat, messages[0]))
            return {"model": self._model, "messages": chat, "tools": tools or None}

        self._capture.add("chat", request, lambda: _completion(self._replies.get(run_id)))

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **kwargs: Any) -> None:
        generation: Any = response.generations[0][0]
        self._replies[run_id] = generation.message.model_copy()


def _as_chat(message: BaseMessage) -> Json:
    if isinstance(blocks := message.content, list):
        kept = [b for b in blocks if isinstance(b, str) or _is_content(b)]
        message = message.model_copy(update={"content": kept})
    chat: Json = convert_to_openai_messages([message])[0]
    if chat["role"] == "tool":
        chat.pop("name", None)  # `ChatOpenAI`, which asks the policy, sends none.
    return chat


def _is_content(block: Json) -> bool:
    return block.get("type") not in (*_NOT_CONTENT, "tool_use") and "cachePoint" not in block


def _completion(reply: BaseMessage | None) -> Json | None:
    if reply is None:
        return None
    about = reply.response_metadata
    ending = next(filter(None, map(about.get, _ENDINGS)), None)
    choice = {"message": _as_chat(reply), "finish_reason": ending}
    return {"model": about.get("model_name"), "choices": [choice]}
