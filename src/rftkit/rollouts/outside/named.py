"""A model that is named, such as `openai/gpt-4.1`, and called through LiteLLM for the agent."""

import asyncio
from typing import Any

import msgspec

from rftkit.chat.messages import unquoted
from rftkit.llm import Llm, LlmSettings
from rftkit.records import Json
from rftkit.rollouts.outside.litellm_changes import change_to
from rftkit.runtime.errors import ContextOverflow, UpstreamFailure, UpstreamRejected
from rftkit.runtime.model.outside_model import NotePause, OutsideModel
from rftkit.runtime.model.samples import Sample
from rftkit.sdk.capture.usage import usage_of
from rftkit.sdk.outages import is_transient
from rftkit.sdk.rate_limits import Patience
from rftkit.transcripts.calls import finish_reason
from rftkit_adapters._overheard import Overheard

_USE_PRODUCTION = (
    "Use `production` in place of the model's name, and the agent's own client makes the call."
)


class NamedModel(OutsideModel):
    """It gets the agent's own limits and settings, or the call is refused."""

    def __init__(self, settings: LlmSettings, setting: str) -> None:
        super().__init__(str(settings.model))
        self.address = settings.api_base
        self._llm = Llm(settings, setting)

    async def sample(self, request: Json, note_pause: NotePause) -> Sample:
        options = {name: value for name, value in request.items() if name != "model"}
        if change := change_to(options, self._llm.model):
            raise UpstreamRejected(
                f"{self.name} cannot be asked as the agent asks: {change}. {_USE_PRODUCTION}"
            )
        overheard = Overheard()
        options["logger_fn"] = lambda call: overheard.hear_body(call.get("original_response"))
        reply = await self._complete(options, note_pause)
        choice = reply.choices[0]
        calls = [call.model_dump() for call in choice.message.tool_calls or ()]
        # LiteLLM says "stop" for a reply with no ending, and for some that ended badly.
        said = overheard.corrected({"choices": [{"finish_reason": choice.finish_reason}]})
        message = {"tool_calls": list(map(unquoted, calls))}
        ending = finish_reason(said["choices"][0]["finish_reason"], message)
        return Sample(
            request=request,
            content=choice.message.content,
            reasoning=getattr(choice.message, "reasoning_content", None),
            tool_calls=calls,
            finish_reason="stop" if ending == "tool_calls" else ending or "unknown",
            stop_reason=None,
            prompt_token_ids=msgspec.Raw(b"[]"),
            prompt_tokens=reply.usage.prompt_tokens,
            completion_tokens=reply.usage.completion_tokens,
            usage_parts=usage_of(reply.usage.model_dump()) or {},
            token_ids=[],
            logprobs=[],
            body=msgspec.json.encode(
                {"choices": [{"logprobs": choice.model_dump().get("logprobs")}]}
            ),
        )

    async def _complete(self, options: Json, note_pause: NotePause) -> Any:
        import openai  # Every run imports this module, and most have no use for that second.

        patience = Patience()
        while True:
            try:
                # A wait inside LiteLLM's client would count against the rollout's deadline.
                return await self._llm.complete(max_retries=0, **options)
            except openai.OpenAIError as error:
                if (pause := patience.pause_after(error)) is None:
                    raise self._failure_of(error) from None
            note_pause(pause)
            await asyncio.sleep(pause)

    def _failure_of(self, error: Exception) -> UpstreamFailure:
        from litellm.exceptions import ContextWindowExceededError

        text = self._llm.explain(error)
        if isinstance(error, ContextWindowExceededError):
            return ContextOverflow(text)
        status = getattr(error, "status_code", 500)
        if status in (400, 422):
            return UpstreamRejected(f"{self.name} refused the call: {text} {_USE_PRODUCTION}")
        # A rate limit gets here only once waiting for it has proved to be of no use.
        retry = is_transient(status) and status != 429
        return UpstreamFailure(f"{self.name} failed: {text}", 502, retry=retry)
