"""The adapter for LangChain and LangGraph, with any chat model."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from rftkit import (
    capture_for_model_call,
    cascade_for_model_call,
    current_rollout,
    rollout_for_model_call,
)
from rftkit.errors import UsageError
from rftkit_adapters._extras import needs_extra

with needs_extra("langchain"):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.runnables import (
        Runnable,
        RunnableBinding,
        RunnableConfig,
        RunnableLambda,
        RunnableParallel,
        RunnableSequence,
    )
    from langchain_core.runnables.config import merge_configs
    from langchain_openai import ChatOpenAI

    from rftkit_adapters import _clients, _fields, _policy, _provider, _routing
    from rftkit_adapters._httpx import (
        create_async_http_client,
        create_http_client,
        create_http_clients,
    )
    from rftkit_adapters._langchain_capture import CaptureHandler

__all__ = ["create_async_http_client", "create_http_client", "create_http_clients", "wrap_model"]

_COPIED_SETTINGS = (
    *("temperature", "top_p", "max_tokens", "stop", "streaming", "disable_streaming"),
    *("callbacks", "tags", "metadata", "name"),
)
# Attributes of one chat model or another that become fields of its requests.
_REQUEST_SETTINGS = (
    *("extra_body", "reasoning_effort", "reasoning", "thinking"),
    *("logprobs", "top_logprobs", "logit_bias", "n", "truncation", "context_management"),
    *("seed", "top_k", "presence_penalty", "frequency_penalty", "verbosity"),
)


def wrap_model(model: BaseChatModel) -> BaseChatModel:
    """A chat model that is `model` in production and the policy during a rollout."""
    if not isinstance(model, BaseChatModel):
        raise UsageError(
            f"wrap_model takes a LangChain chat model, not {type(model).__name__}. Wrap the model "
            "first, and then call bind_tools or with_structured_output on the result."
        )
    if isinstance(model, _RoutedModel):
        return model
    policy = cache(lambda: _policy_model(model))
    return _RoutedModel(production=model, policy=policy, profile=getattr(model, "profile", None))


def _policy_model(model: BaseChatModel) -> ChatOpenAI:
    """A `ChatOpenAI` with `model`'s settings. Its client looks up the rollout for each request."""
    settings: dict[str, Any] = {name: getattr(model, name, None) for name in _COPIED_SETTINGS}
    settings["stop"] = settings["stop"] or getattr(model, "stop_sequences", None)
    # Even an explicit False would stop LangGraph from streaming this model.
    settings["streaming"] = settings["streaming"] or None
    settings = {name: value for name, value in settings.items() if value is not None}
    settings |= {"model": "default", "api_key": _clients.NO_KEY, "base_url": _clients.NO_URL}
    fields = _request_fields(model)
    # `ChatOpenAI` refuses, in `model_kwargs`, a field that it has an argument for.
    named = {name for key, field in ChatOpenAI.model_fields.items() for name in (key, field.alias)}
    settings |= {name: fields.pop(name) for name in named & fields.keys() if name}
    policy = ChatOpenAI(
        **settings,
        model_kwargs={**fields, "extra_headers": _policy.asking_for(_name_of(model))},
        root_client=_policy.relay(),
        client=_policy.relay().chat.completions,
        root_async_client=_policy.async_relay(),
        async_client=_policy.async_relay().chat.completions,
        use_responses_api=False,
        stream_usage=True,
        # A cached reply is no sample, and a sample must not be served in production later.
        cache=False,
    )
    # LangChain fills this in at the first call, which can crash if threads make that call together.
    getattr(policy, "_serialized", None)
    return policy


def _name_of(model: BaseChatModel) -> object:
    names = (getattr(model, name, None) for name in ("model_name", "model_id", "model"))
    return next((name for name in names if isinstance(name, str)), None)


def _request_fields(model: BaseChatModel, warn: bool = True) -> dict[str, Any]:
    sent = {name: getattr(model, name, None) for name in _REQUEST_SETTINGS}
    if isinstance(sent["reasoning"], bool):  # Ollama's switch
        sent["thinking"] = {"type": "enabled" if sent.pop("reasoning") else "disabled"}
    for holder in ("additional_model_request_fields", "model_kwargs"):
        sent |= getattr(model, holder, None) or {}
    return _fields.request_fields(sent, warn)


class _ProviderCall(RunnableBinding[Any, Any]):
    """The production model, with each way of calling it sent through `_routing` and `_provider`.

    `policy` gives the same runnable on a `ChatOpenAI`, which parses the small model's replies.
    """

    policy: Callable[[], Any]
    chat_model: Any

    def invoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        as_usual = partial(super().invoke, input, config, **kwargs)
        return _routing.call(
            partial(self.chat_request, input, kwargs),
            lambda _: self.policy().invoke(input, config, **kwargs),
            lambda: _provider.call(as_usual),
        )

    async def ainvoke(self, input: Any, config: Any = None, **kwargs: Any) -> Any:
        as_usual = partial(super().ainvoke, input, config, **kwargs)
        return await _routing.call_async(
            partial(self.chat_request, input, kwargs),
            lambda _: self.policy().ainvoke(input, config, **kwargs),
            lambda: _provider.call_async(as_usual),
        )

    def stream(self, input: Any, config: Any = None, **kwargs: Any) -> Iterator[Any]:
        return _routing.stream(
            partial(self.chat_request, input, kwargs),
            lambda _: self.policy().stream(input, config, **kwargs),
            _provider.stream(partial(super().stream, input, config, **kwargs)),
        )

    def astream(self, input: Any, config: Any = None, **kwargs: Any) -> AsyncIterator[Any]:
        return _routing.stream_async(
            partial(self.chat_request, input, kwargs),
            lambda _: self.policy().astream(input, config, **kwargs),
            _provider.stream_async(partial(super().astream, input, config, **kwargs)),
        )

    def chat_request(self, input: Any, kwargs: dict[str, Any]) -> Mapping[str, Any]:
        """What the policy would be sent. Running it to find out would alert the callbacks."""
        model, bound = _first_model(self.policy())
        messages = model._convert_input(input).to_messages()
        request = _fields.flattened(model._get_request_payload(messages, **bound | kwargs))
        failed = {m.tool_call_id for m in messages if getattr(m, "status", None) == "error"}
        for message in request["messages"]:
            if message.get("tool_call_id") in failed:
                message["is_error"] = True
        request |= _fields.guardrails_in(vars(_first_model(self.chat_model)[0]))
        return _fields.with_schema(request | {"model": _name_of(self.chat_model)})


def _first_model(runnable: Any) -> tuple[Any, dict[str, Any]]:
    """The chat model that `bind_tools` or `with_structured_output` wrapped, and its arguments."""
    if isinstance(runnable, RunnableSequence):
        return _first_model(runnable.first)
    if isinstance(runnable, RunnableParallel):
        return _first_model(runnable.steps__["raw"])
    if isinstance(runnable, RunnableBinding):
        model, arguments = _first_model(runnable.bound)
        return model, arguments | dict(runnable.kwargs)
    return runnable, {}


class _RoutedModel(BaseChatModel):
    """Routes each public method to production or the policy, so each keeps its cache and limits."""

    production: Any
    # Built in the first rollout, so that what OpenAI's API lacks cannot break production.
    policy: Callable[[], Any]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "production":
            return super().__getattr__(name)  # type: ignore[misc]
        return getattr(self.production, name)

    def _route(self) -> Any:
        return self._choose(self.production, self.policy)

    def _choose(self, production: Any, policy: Callable[[], Any]) -> Any:
        """If capture is on, its callback is added to those of each of production's calls."""
        if rollout_for_model_call():
            return policy()
        config = self._capture_config()
        if not (config or cascade_for_model_call()):
            return production
        return _ProviderCall(
            bound=production,
            config_factories=[lambda _: config],
            policy=policy,
            chat_model=self.production,
        )

    def _capture_config(self) -> RunnableConfig:
        def settings() -> dict[str, Any]:
            fields = _fields.flattened(_request_fields(self.production, warn=False))
            return fields | {"model": _name_of(self.production)}

        capture = capture_for_model_call()
        return {"callbacks": [CaptureHandler(capture, settings)]} if capture else {}

    def _callbacks(self, given: Any) -> Any:
        """For `generate`, which takes no config."""
        ours = self._capture_config()
        return merge_configs({"callbacks": given or []}, ours)["callbacks"] if ours else given

    @property
    def _llm_type(self) -> str:
        return "rftkit"

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        return self._route()._generate(*args, **kwargs)

    def generate(
        self, messages: Any, stop: Any = None, callbacks: Any = None, **kwargs: Any
    ) -> Any:
        model = self._route()
        as_usual = partial(model.generate, messages, stop, self._callbacks(callbacks), **kwargs)
        return _routing.call(
            lambda: _only_request(model, messages, kwargs | {"stop": stop}),
            lambda _: self.policy().generate(messages, stop, callbacks, **kwargs),
            lambda: _provider.call(as_usual),
        )

    async def agenerate(
        self, messages: Any, stop: Any = None, callbacks: Any = None, **kwargs: Any
    ) -> Any:
        model = self._route()
        as_usual = partial(model.agenerate, messages, stop, self._callbacks(callbacks), **kwargs)
        return await _routing.call_async(
            lambda: _only_request(model, messages, kwargs | {"stop": stop}),
            lambda _: self.policy().agenerate(messages, stop, callbacks, **kwargs),
            lambda: _provider.call_async(as_usual),
        )

    def invoke(self, *args: Any, **kwargs: Any) -> Any:
        return self._route().invoke(*args, **kwargs)

    async def ainvoke(self, *args: Any, **kwargs: Any) -> Any:
        reply = await self._route().ainvoke(*args, **kwargs)
        # The call ran in a task of LangChain's, so this context has not yet seen its turn.
        rollout, response_id = current_rollout(), reply.response_metadata.get("id")
        if rollout and response_id and rollout_for_model_call():
            rollout.note_response(response_id)
        return reply

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        return self._route().stream(*args, **kwargs)  # type: ignore[no-any-return]

    def astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        return self._route().astream(*args, **kwargs)  # type: ignore[no-any-return]

    def get_token_ids(self, text: str) -> list[int]:
        return self.production.get_token_ids(text)  # type: ignore[no-any-return]

    def get_num_tokens_from_messages(self, *args: Any, **kwargs: Any) -> int:
        return int(self.production.get_num_tokens_from_messages(*args, **kwargs))

    def bind_tools(self, *args: Any, **kwargs: Any) -> Runnable[Any, Any]:
        bound = {
            "production": self.production.bind_tools(*args, **kwargs),
            "policy": cache(lambda: self.policy().bind_tools(*args, **kwargs)),
        }
        return self.model_copy(update=bound)

    def with_structured_output(self, *args: Any, **kwargs: Any) -> Runnable[Any, Any]:
        production = self.production.with_structured_output(*args, **kwargs)
        policy = cache(lambda: self.policy().with_structured_output(*args, **kwargs))
        # A lambda that returns a runnable has it run on the same input.
        return RunnableLambda(lambda _: self._choose(production, policy))


def _only_request(model: Any, prompts: Any, kwargs: dict[str, Any]) -> Mapping[str, Any] | None:
    """`generate` makes a call for each prompt, and production answers them if there are several."""
    return model.chat_request(prompts[0], kwargs) if len(prompts) == 1 else None
