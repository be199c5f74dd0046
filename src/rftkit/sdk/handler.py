"""The `rft_handler` decorator, for functions, coroutines and both kinds of generator."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import aclosing
from typing import Any, NamedTuple, TypeVar, cast, overload

from rftkit.errors import UsageError
from rftkit.sdk.background import in_new_task, in_new_thread
from rftkit.sdk.capture.writer import guard_exits
from rftkit.sdk.deployed_call import deployed_call
from rftkit.sdk.handler_call import HandlerCall
from rftkit.sdk.lifecycle import Lifecycle, lifecycle_of
from rftkit.sdk.payload_model import annotated_model, built_from, names_a_rollout

F = TypeVar("F", bound=Callable[..., Any])

_MARK = "__rftkit_handler__"


@overload
def rft_handler(func: F, *, background: bool = False) -> F: ...
@overload
def rft_handler(*, background: bool = False) -> Callable[[F], F]: ...
def rft_handler(func: F | None = None, *, background: bool = False) -> F | Callable[[F], F]:
    """Make an agent's entrypoint trainable. A payload that names no rollout passes through.

    For one that does, the handler runs with `current_rollout()` set, and its reward or error is
    reported. With `background=True` the caller is answered at once and the report follows.
    """
    if func is None:
        return lambda later: rft_handler(later, background=background)
    if isinstance(func, staticmethod | classmethod):
        return cast(F, type(func)(rft_handler(func.__func__, background=background)))
    if not callable(func):
        raise UsageError(
            f"rft_handler decorates a function, not {func!r}. Options go by name, as in "
            "@rft_handler(background=True)."
        )
    handler = _Handler(func, background)
    guard_exits()  # Now, since a server may call the handler in no thread that can take a signal.
    wrapper = functools.wraps(func)(_wrapper_for(handler))
    setattr(wrapper, _MARK, True)
    if handler.signature_with_context is not None:
        wrapper.__signature__ = handler.signature_with_context  # type: ignore[attr-defined]
    return cast(F, wrapper)


def is_rft_handler(fn: object) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return hasattr(fn, _MARK) or hasattr(type(fn).__call__, _MARK)


class _Call(NamedTuple):
    """One call of a handler. `lifecycle` is None in production, unless capture or routing is on."""

    run: Callable[[], Any]
    lifecycle: HandlerCall | None
    context: object


class _Handler:
    """A decorated function, and where its signature takes the payload and the host's context."""

    def __init__(self, func: Callable[..., Any], background: bool) -> None:
        self.func = func
        self.background = background
        signature = inspect.signature(func)
        parameters = list(signature.parameters.values())
        self._index = int(bool(parameters) and parameters[0].name in ("self", "cls"))
        if len(parameters) <= self._index:
            raise UsageError(
                f"{getattr(func, '__qualname__', func)} takes no payload. Give it a parameter "
                "for one, as in `def handler(payload):`."
            )
        payload = parameters[self._index]
        self._name, self._annotation = payload.name, payload.annotation
        self._takes_context = any(
            each.kind <= each.VAR_POSITIONAL for each in parameters[self._index + 1 :]
        ) or (payload.kind is payload.VAR_POSITIONAL)
        # AgentCore's app, which must be told that we are busy, is only reachable through the
        # request context, and it passes that only to a handler whose signature asks for it.
        self.signature_with_context = None
        if background and payload is parameters[-1] and payload.kind < payload.VAR_POSITIONAL:
            context = inspect.Parameter("context", payload.POSITIONAL_OR_KEYWORD, default=None)
            self.signature_with_context = signature.replace(parameters=[*parameters, context])

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        index = self._index
        payload = args[index] if len(args) > index else kwargs.get(self._name)
        context = args[index + 1] if len(args) > index + 1 else kwargs.get("context")
        # Lambda passes its context to every handler, whether that has a parameter for it or not.
        unwanted = not self._takes_context and hasattr(context, "aws_request_id")
        if self.signature_with_context is not None or unwanted:
            args = args[: index + 1]
        if self.signature_with_context is not None:
            kwargs.pop("context", None)
        lifecycle = lifecycle_of(payload) or deployed_call(payload, context)
        run = functools.partial(self.func, *args, **kwargs)
        # In production the handler's server has built its model. A trainer sends a dict.
        if isinstance(payload, dict) and names_a_rollout(payload) and self._payload_model:
            run = functools.partial(self._call_with_model, payload, args, kwargs)
        return _Call(run, lifecycle, context)

    @functools.cached_property
    def _payload_model(self) -> Any:
        return annotated_model(self.func, self._annotation)

    def _call_with_model(
        self, payload: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        model, index = built_from(self._payload_model, payload), self._index
        if len(args) > index:
            return self.func(*args[:index], model, *args[index + 1 :], **kwargs)
        return self.func(*args, **{**kwargs, self._name: model})


def _wrapper_for(handler: _Handler) -> Callable[..., Any]:
    """A wrapper of the handler's own kind, because servers choose how to call it by its kind."""
    candidates = (handler.func, type(handler.func).__call__)
    if any(map(inspect.isasyncgenfunction, candidates)):
        return _async_generator(handler)
    if any(map(inspect.isgeneratorfunction, candidates)):
        return _generator(handler)
    if any(map(inspect.iscoroutinefunction, candidates)):
        return _coroutine(handler)
    return _function(handler)


def _function(handler: _Handler) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = handler.bind(args, kwargs)
        if call.lifecycle is None:
            return call.run()
        if handler.background and isinstance(call.lifecycle, Lifecycle):
            return in_new_thread(call.lifecycle, call.run, call.context)
        return call.lifecycle.call(call.run)

    return wrapper


def _coroutine(handler: _Handler) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = handler.bind(args, kwargs)
        if call.lifecycle is None:
            return await call.run()
        if handler.background and isinstance(call.lifecycle, Lifecycle):
            return in_new_task(call.lifecycle, call.run, call.context)
        return await call.lifecycle.call_async(call.run)

    return wrapper


def _generator(handler: _Handler) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        call = handler.bind(args, kwargs)
        if call.lifecycle is None:
            return (yield from call.run())
        if handler.background and isinstance(call.lifecycle, Lifecycle):
            yield in_new_thread(call.lifecycle, call.run, call.context)
            return None
        return (yield from call.lifecycle.call(call.run))

    return wrapper


def _async_generator(handler: _Handler) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        call = handler.bind(args, kwargs)
        stream = call.run()

        async def start() -> Any:
            return stream

        if handler.background and isinstance(call.lifecycle, Lifecycle):
            yield in_new_task(call.lifecycle, start, call.context)
            return
        events = stream if call.lifecycle is None else await call.lifecycle.call_async(start)
        async with aclosing(events):
            step = events.asend(None)
            while True:
                try:
                    event = await step
                except StopAsyncIteration:
                    return
                try:
                    step = events.asend((yield event))
                except Exception as error:
                    step = events.athrow(error)

    return wrapper
