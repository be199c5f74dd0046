"""A model in the policy's place, called through LiteLLM: a baseline to compare, or a teacher."""

import asyncio

import msgspec

from rftkit.llm import Llm
from rftkit.records import Json
from rftkit.runtime.errors import ContextOverflow, UpstreamFailure
from rftkit.runtime.samples import Sample

# The gateway's other sampling fields are vLLM's, set to values that change nothing.
_PASSED_ON = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("stop", "temperature", "max_tokens", "logprobs", "top_logprobs"),
    *("reasoning_effort", "thinking", "extra_body"),
)


class BaselineModel:
    """Answers the agent in the policy's place. With no token ids, nothing can be trained on."""

    def __init__(
        self, model: str, api_base: str | None, api_key_env: str | None, setting: str = "--model"
    ) -> None:
        self.model, self._llm = model, Llm(model, api_base, api_key_env, setting)
        # A provider's rate limit is far below what a local model server takes.
        self._semaphore = asyncio.Semaphore(16)

    async def sample(self, request: Json) -> Sample:
        import openai  # Every run imports this module, and most have no use for that second.

        options = {name: request[name] for name in _PASSED_ON if name in request}
        if request["top_p"] < 1:  # some providers refuse it beside a temperature
            options["top_p"] = request["top_p"]
        try:
            async with self._semaphore:
                reply = await self._llm.complete(drop_params=True, **options)
        except openai.OpenAIError as error:
            from litellm.exceptions import ContextWindowExceededError

            status, text = getattr(error, "status_code", 500), self._llm.explain(error)
            if isinstance(error, ContextWindowExceededError):
                raise ContextOverflow(text) from None
            transient = status in (408, 429) or status >= 500
            raise UpstreamFailure(f"{self.model} failed: {text}", 502, retry=transient) from None
        choice = reply.choices[0]
        return Sample(
            request=request,
            content=choice.message.content,
            reasoning=getattr(choice.message, "reasoning_content", None),
            tool_calls=[call.model_dump() for call in choice.message.tool_calls or ()],
            finish_reason="length" if choice.finish_reason == "length" else "stop",
            stop_reason=None,
            prompt_token_ids=msgspec.Raw(b"[]"),
            prompt_tokens=reply.usage.prompt_tokens,
            completion_tokens=reply.usage.completion_tokens,
            token_ids=[],
            logprobs=[],
            body=msgspec.json.encode(
                {"choices": [{"logprobs": choice.model_dump().get("logprobs")}]}
            ),
        )
