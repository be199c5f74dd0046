"""Starts and stops what rollouts need: the backend, the runtime, the agent and the judge."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from rftkit.backends import Backend, Serving
from rftkit.dispatch import create_dispatcher
from rftkit.rewards.judge import Judge
from rftkit.runtime import Runtime
from rftkit.store import Policy, Store
from rftkit.training.concurrency import all_of
from rftkit.training.config import Config
from rftkit.training.executor import Executor

Agent = Callable[..., Any]


@dataclass(frozen=True)
class Services:
    """`policy` is the newest that the backend had when it started."""

    backend: Backend
    runtime: Runtime
    executor: Executor
    judge: Judge | None
    policy: Policy


@asynccontextmanager
async def start_services(
    config: Config, store: Store, backend: Backend, agent: Agent | None
) -> AsyncIterator[Services]:
    dispatcher = create_dispatcher(config.agent, root=config.root, agent=agent)
    judge = Judge(config.judge, config.train.seed) if config.judge else None
    runtime = Runtime(
        store,
        host=config.runtime.host,
        port=config.runtime.port,
        public_url=config.runtime.public_url,
        tls_cert=config.path(config.runtime.tls_cert),
        tls_key=config.path(config.runtime.tls_key),
        tools="native" if backend.shows_tools else "auto",
    )
    async with AsyncExitStack() as stack:
        stack.push_async_callback(backend.close)
        await stack.enter_async_context(runtime)
        stack.push_async_callback(dispatcher.close)
        # Together, so that a mistake in the agent does not wait for the model to load.
        starts: list[Any] = [backend.start(), dispatcher.start(runtime.url)]
        if judge:
            starts.append(judge.start())
        serving: Serving = (await all_of(starts))[0]
        runtime.set_upstream(serving.base_url, serving.api_key)
        executor = Executor(runtime, store, dispatcher, config.agent, config.rules)
        yield Services(backend, runtime, executor, judge, serving.policy)
