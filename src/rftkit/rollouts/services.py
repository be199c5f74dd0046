"""Starts and stops what rollouts need: the backend, the runtime, the agent and the judge."""

import json
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from rftkit.backends import Backend, Serving
from rftkit.concurrency import all_of
from rftkit.config.prompts import request_options
from rftkit.config.schema import Config
from rftkit.dispatch import AgentSettings, Dispatcher, Grader, create_dispatcher
from rftkit.dispatch.kinds import KINDS
from rftkit.errors import UsageError
from rftkit.records import REFERENCE, Alarm, Json, Policy, Task
from rftkit.rewards.judge.judge import Judge
from rftkit.rollouts.executor import Executor
from rftkit.runtime import Runtime
from rftkit.runtime.options import PROMPT_FORMAT, RequestOptions
from rftkit.store import Store
from rftkit.tasks import BUILT_IN_AGENT
from rftkit.tasks.agents.replay import RECORDED

Agent = Callable[..., Any]

# A quick tunnel takes 200 requests at a time, and some rollouts make two at once.
_QUICK_TUNNEL, _QUICK_TUNNEL_ROLLOUTS = ".trycloudflare.com", 150


@dataclass(frozen=True)
class AgentServices:
    """The running parts that every rollout needs, and all that an outside model's does."""

    runtime: Runtime
    executor: Executor
    judge: Judge | None
    warnings: list[str]

    def take_alarms(self) -> list[Alarm]:
        """The runtime's warnings about the agent's requests since this was last called."""
        taken, self.warnings[:] = list(self.warnings), []
        return [Alarm("request", 1, text) for text in taken]


@dataclass(frozen=True)
class Services(AgentServices):
    """With a backend. `policy` is its newest at its start, and `width` is as in `Serving`."""

    backend: Backend
    policy: Policy
    chat_format: str
    width: int | None


@asynccontextmanager
async def start_services(
    config: Config,
    store: Store,
    backend: Backend,
    agent: Agent | None,
    requests: RequestOptions | None = None,
) -> AsyncIterator[Services]:
    """Starts them together, and stops them on leaving.

    `requests` are the options that a run began with, and by default those of a new run.
    """
    requests = requests or request_options(config.model_dump(), PROMPT_FORMAT, None)
    started: list[Serving] = []

    async def start_backend() -> None:
        started.append(await backend.start(requests.chat_format))

    async with AsyncExitStack() as stack:
        stack.push_async_callback(backend.close)
        # Together, so that a mistake in the agent does not wait for the model to load.
        starting = start_agent(config, store, agent, requests, beside=start_backend)
        parts = await stack.enter_async_context(starting)
        [serving] = started
        parts.runtime.set_upstream(
            serving.base_url, serving.api_key, serving.is_ours, serving.chat_format
        )
        chosen = serving.chat_format.name if serving.chat_format else requests.chat_format
        yield Services(
            **vars(parts),
            backend=backend,
            policy=serving.policy,
            chat_format=chosen,
            width=serving.width,
        )


@asynccontextmanager
async def start_agent(
    config: Config,
    store: Store,
    agent: Agent | None,
    requests: RequestOptions | None = None,
    beside: Callable[[], Coroutine[Any, Any, None]] | None = None,
) -> AsyncIterator[AgentServices]:
    """Starts all but a backend. `beside` runs while the agent starts."""
    warnings: list[str] = []
    has_grader = config.agent.grader and (config.tasks.validation or not config.tasks.transcripts)
    grader = Grader(config.agent, config.root) if has_grader else None
    judge = judge_for(config, store.task)
    runtime = Runtime(
        store,
        host=config.runtime.host,
        port=config.runtime.port,
        public_url=config.runtime.public_url,
        tls_cert=config.path(config.runtime.tls_cert),
        tls_key=config.path(config.runtime.tls_key),
        requests=requests,
        warn=warnings.append,
    )
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(runtime)
        agent = agent or await _agent_with_tools(config, requests or RequestOptions(), stack)
        dispatcher = _dispatcher_for(config, agent)
        stack.push_async_callback(dispatcher.close)
        starts = [beside()] if beside else []
        starts.append(dispatcher.start(runtime.url))
        starts += [scorer.start() for scorer in (grader, judge) if scorer]
        await all_of(starts)
        settings = _within_the_tunnel(config.agent, runtime.url, warnings.append)
        executor = Executor(runtime, store, dispatcher, settings, config.rules, grader)
        yield AgentServices(runtime, executor, judge, warnings)


def judge_for(config: Config, task_of: Callable[[str], Task]) -> Judge | None:
    """The config's judge. For a replayed task, it is shown the recorded reply.

    For any other it is shown the task's reference, if there is one.
    """

    def recorded(task_id: str) -> Json | str | None:
        row = task_of(task_id).row
        if config.tasks.transcripts and RECORDED in row:
            reply: Json = row[RECORDED]
            return reply
        reference = row.get(REFERENCE)
        if reference is None or isinstance(reference, str):
            return reference
        return json.dumps(reference, ensure_ascii=False)

    return Judge(config.judge, config.train.seed, recorded) if config.judge else None


def _dispatcher_for(config: Config, agent: Agent | None) -> Dispatcher:
    own = partial(create_dispatcher, config.agent, root=config.root, agent=agent)
    if not config.tasks.transcripts:
        return own()
    from rftkit.rollouts.replay_dispatcher import ReplayDispatcher  # It imports OpenAI's client.

    has_judge = config.judge is not None
    return ReplayDispatcher(config.root, has_judge, own() if config.tasks.validation else None)


async def _agent_with_tools(
    config: Config, requests: RequestOptions, stack: AsyncExitStack
) -> Agent | None:
    """The built-in agent, connected to `tasks.mcp` until `stack` closes, if the run uses both."""
    if not (config.tasks.mcp and config.agent.target == BUILT_IN_AGENT):
        return None
    if config.agent.kind is not KINDS["in-process"]:
        raise UsageError(
            "With tasks.mcp the built-in agent runs in the trainer's process, and not "
            f"{config.agent.kind.where}. Remove that from [agent], or set agent.target."
        )
    from rftkit.tasks.agents.built_in import with_tools
    from rftkit.tasks.agents.toolbox import Toolbox

    toolbox = Toolbox(config.tasks, config.root, text_only=requests.prompt_format < 3)
    return with_tools(await stack.enter_async_context(toolbox))


def _within_the_tunnel(
    agent: AgentSettings, url: str, warn: Callable[[str], None]
) -> AgentSettings:
    is_quick = (urlsplit(url).hostname or "").endswith(_QUICK_TUNNEL)
    if not is_quick or agent.concurrency <= _QUICK_TUNNEL_ROLLOUTS:
        return agent
    warn(
        f"A quick tunnel allows 200 requests at once, so at most {_QUICK_TUNNEL_ROLLOUTS} rollouts "
        "run at a time. For more, use a named tunnel."
    )
    return agent.model_copy(update={"concurrency": _QUICK_TUNNEL_ROLLOUTS})
