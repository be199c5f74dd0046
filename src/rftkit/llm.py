"""A model other than the policy, reached through LiteLLM: a judge, a task writer or a teacher."""

import os
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import tenacity
from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from rftkit.errors import UsageError
from rftkit.keys import read_key, without_key
from rftkit.sdk.outages import is_outage
from rftkit.sdk.rate_limits import asked_pause

_LONGEST_WAIT = 60

_Stripped = Annotated[str, StringConstraints(strip_whitespace=True)]


class LlmSettings(BaseModel):
    """The keys that name an outside model and say how to reach it, in any table of the config."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: _Stripped | None = Field(default=None, min_length=1)
    api_base: _Stripped | None = None
    api_key_env: _Stripped | None = None


class Llm:
    """A LiteLLM model with its API key. `setting` is the option that named it, for errors.

    Making the first one imports LiteLLM, which takes seconds.
    """

    def __init__(self, settings: LlmSettings, setting: str) -> None:
        assert settings.model is not None
        model, api_base = settings.model, settings.api_base or None
        # Without this, importing LiteLLM downloads a price list.
        os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        import litellm

        # LiteLLM prints advice to standard output, and its own logging warns about every reply.
        litellm.suppress_debug_info = True
        warnings.filterwarnings("ignore", r"(?s)Pydantic serializer warnings.*Expected `Message`")
        try:
            provider = litellm.get_llm_provider(model)[1]
        except litellm.exceptions.BadRequestError:
            raise UsageError(
                f"LiteLLM does not know who serves {model!r}. Put the provider in front. For a "
                f"server of your own, write {setting} openai/{model} and give its API base."
            ) from None
        self.model = model if "/" in model else f"{provider}/{model}"
        self.api_base, self.api_key = api_base, None
        usual_variable = "OPENAI_API_KEY" if provider == "openai" and not api_base else None
        if variable := settings.api_key_env or usual_variable:
            self.api_key = read_key(variable)
            if not self.api_key:
                raise UsageError(f"{model} needs a key. Set {variable} in the environment.")
        elif provider == "openai":
            # Your own server gets no key that you did not name, but OpenAI's client insists on one.
            self.api_key = "no-key"
        # Given none, LiteLLM finds the provider's key by itself.
        self._sent_key = self.api_key or os.environ.get(f"{provider.upper()}_API_KEY", "").strip()

    async def complete(self, **options: Any) -> Any:
        import litellm

        return await litellm.acompletion(
            model=self.model, api_base=self.api_base, api_key=self.api_key, **options
        )

    def explain(self, error: Exception) -> str:
        """The start of an error's text, without the key, which a provider may have quoted."""
        return without_key(str(error), self._sent_key)[:500]


def retrying(retries: int, *errors: type[Exception], backoff: float = 1) -> tenacity.AsyncRetrying:
    """Makes a call again after any of these `errors`, and in the end raises the last."""
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(errors),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=_wait(backoff),
        reraise=True,
    )


def _wait(backoff: float) -> Callable[[tenacity.RetryCallState], float]:
    """Exponential with half of it random, or what the provider asks. None after a bad reply."""
    growing = tenacity.wait_exponential(backoff / 2) + tenacity.wait_random_exponential(backoff / 2)

    def seconds(state: tenacity.RetryCallState) -> float:
        error = state.outcome and state.outcome.exception()
        if not (error and is_outage(error)):
            return 0
        return min(_LONGEST_WAIT, max(asked_pause(error) or 0, growing(state)))

    return seconds
