"""Any LiteLLM model in the policy's place, to be measured. Importing this takes seconds."""

import asyncio
import os
import warnings

import litellm
import msgspec
import openai

from rftkit.errors import UsageError
from rftkit.runtime.upstream import Overflow, Sample, UpstreamFailure
from rftkit.store import Json

# The gateway's other sampling fields are vLLM's, set to values that change nothing.
_PASSED_ON = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "response_format"),
    *("stop", "temperature", "max_tokens"),
)


class Yardstick:
    """Its samples hold no token ids and no logprobs, so there is nothing in them to train on."""

    def __init__(self, model: str, api_base: str | None, api_key_env: str | None) -> None:
        litellm.suppress_debug_info = True
        warnings.filterwarnings("ignore", r"(?s)Pydantic serializer warnings.*Expected `Message`")
        try:
            provider = litellm.get_llm_provider(model)[1]
        except openai.BadRequestError:
            raise UsageError(
                f"LiteLLM does not know who serves {model!r}. Put the provider in front. For a "
                f"server of your own, write --model openai/{model} with --api-base."
            ) from None
        self.model, self._api_base, self._key = model, api_base, None
        if variable := api_key_env or (provider == "openai" and not api_base and "OPENAI_API_KEY"):
            if not (key := os.environ.get(variable)):
                raise UsageError(f"{model} needs a key. Set {variable} in the environment.")
            self._key = key
        elif provider == "openai":
            self._key = "none"  # Your own server gets no key that you did not name.
        # A provider's rate limit is far below what a local model server takes.
        self._room = asyncio.Semaphore(16)

    async def sample(self, request: Json) -> Sample:
        options = {name: request[name] for name in _PASSED_ON if name in request}
        if request["top_p"] < 1:  # some providers refuse it beside a temperature
            options["top_p"] = request["top_p"]
        try:
            async with self._room:
                reply = await litellm.acompletion(
                    model=self.model,
                    api_base=self._api_base,
                    api_key=self._key,
                    drop_params=True,
                    **options,
                )
        except litellm.exceptions.ContextWindowExceededError as error:
            raise Overflow(str(error)[:500]) from None
        except openai.OpenAIError as error:
            status = getattr(error, "status_code", 500)
            text = str(error).replace(self._key, "[hidden]") if self._key else str(error)
            passing = status in (408, 429) or status >= 500
            raise UpstreamFailure(
                f"{self.model} failed: {text[:500]}", 502, retry=passing
            ) from None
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
            body=b'{"choices": [{"logprobs": null}]}',
        )
