"""Runs tasks under one model after another. A rollout that is stored is not run again."""

import os
import re
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rftkit.backends import Backend, integrity
from rftkit.backends.remote import RemoteRecord
from rftkit.concurrency import all_of, first_of
from rftkit.config.schema import Config
from rftkit.console import Progress
from rftkit.errors import RunError
from rftkit.evaluation.checkpoint_snapshot import CheckpointSnapshot
from rftkit.evaluation.scoring import Place, Samples, comparing
from rftkit.evaluation.validation import conditions_of
from rftkit.records import FailedRollout, Policy, RolloutRecord, Slot, Split, Task, Trajectory
from rftkit.rollouts.agent_identity import is_remote
from rftkit.rollouts.executor import Filled
from rftkit.rollouts.failures import explained, failure_alarms
from rftkit.rollouts.outside import OutsideModel, require_deployed_agent
from rftkit.rollouts.outside.cascade import CascadeModel, met_a_server_fault
from rftkit.rollouts.outside.deployed import Deployed
from rftkit.rollouts.reuse import reusable_among
from rftkit.rollouts.services import Agent, AgentServices, start_agent, start_services
from rftkit.runtime.options import RequestOptions
from rftkit.sdk.payload import PRODUCTION
from rftkit.store import Store
from rftkit.tasks.agents.replay import is_replay
from rftkit.tasks.splits import digest_of

# With all tasks running at once, a rollout's time would be mostly queueing. So a few run alone.
_MOST_ALONE = 21
_ALONE_SECONDS = 20.0
_REMOTE_AGENT_SECONDS = 24 * 3600
# Where these lead, another model may be production.
_PROVIDER_VARIABLE = re.compile(r"(OPENAI|ANTHROPIC|AZURE|AWS)_.*(URL|BASE|ENDPOINT|MODEL).*")

Backends = Callable[[Config, Path], Backend]


@dataclass(frozen=True)
class Measured:
    """One model's rollouts. `attempts` has the last at each place, and `samples` those that count.

    `seconds` are the times of the rollouts that ran alone. `key` names the model, the agent and
    the settings.
    """

    name: str
    source: str
    samples: Samples
    attempts: Samples
    failures: list[FailedRollout]
    seconds: list[float]
    key: str


@dataclass(frozen=True)
class _Started:
    services: AgentServices
    policy: Policy
    backend: Backend | None = None


@dataclass(frozen=True)
class _Model:
    """`key` names all but the task that a rollout depends on. `validated` are the run's own."""

    name: str
    source: str
    key: object
    start: Callable[[Store], AbstractAsyncContextManager[_Started]]
    outside: OutsideModel | None = None
    validated: Sequence[Trajectory] = ()


@dataclass(frozen=True)
class Measurer:
    """Keeps a store in `kept_in` for each model, agent and settings, and works in `scratch`.

    With `fresh` it uses nothing that is stored. With `timed` it runs a few rollouts alone first.
    """

    config: Config
    tasks: list[Task]
    split: Split
    run_dir: Path | None
    kept_in: Path
    scratch: Path
    progress: Progress
    agent: Agent | None
    backends: Backends
    requests: RequestOptions | None
    identity: str
    fresh: bool = False
    timed: bool = False

    async def base(self) -> Measured:
        config = _with_train(self._agents_config, init_adapter=None)
        model = self._policy("base", config.model, config, weights=None, policy_step=0)
        return await self._measure(model)

    async def candidate(
        self,
        name: str,
        model: CheckpointSnapshot,
        deployed: Deployed | None,
        confidence: float | None,
    ) -> Measured:
        """The checkpoint, or its `deployed` copy. With a `confidence`, production is behind it."""
        cascade = None if confidence is None else CascadeModel(confidence, deployed)
        if deployed:
            return await self.deployed(name, deployed, cascade)
        return await self.checkpoint(name, model, cascade)

    async def deployed(
        self, name: str, deployed: Deployed, cascade: CascadeModel | None = None
    ) -> Measured:
        sampling = None if cascade else asdict(self.config.eval_sampling)
        model = self._outside(name, cascade or deployed)
        return await self._measure(replace(model, source=deployed.url, key=[model.key, sampling]))

    async def checkpoint(
        self, name: str, model: CheckpointSnapshot, cascade: CascadeModel | None = None
    ) -> Measured:
        config = _with_train(
            self._agents_config,
            init_adapter=str(model.adapter),
            lora_rank=model.rank,
            lora_alpha=model.alpha,
        )
        source = f"{self.run_dir} after step {model.step}"
        if model.steps and model.steps[-1].supervised:
            source += " (warm start)"
        weights = [integrity.digest_of(model.adapter / file) for file in integrity.ADAPTER_FILES]
        policy = self._policy(name, source, config, weights, model.policy_step)
        if cascade:
            key = [policy.key, self._key_of(cascade)]
            policy = replace(policy, key=key, outside=cascade, validated=())
        return await self._measure(policy)

    async def outside(self, model: OutsideModel) -> Measured:
        """Its results are called production's, even if a named model stands in for that."""
        self.check(model)
        return await self._measure(self._outside(PRODUCTION, model))

    def _outside(self, name: str, model: OutsideModel) -> _Model:
        @asynccontextmanager
        async def start(store: Store) -> AsyncIterator[_Started]:
            async with start_agent(self._agents_config, store, self.agent) as services:
                yield _Started(services, Policy(model.name, 0))

        return _Model(name, model.name, self._key_of(model), start, model)

    def _key_of(self, model: OutsideModel) -> list[object]:
        providers = sorted(each for each in os.environ.items() if _PROVIDER_VARIABLE.match(each[0]))
        return [self.identity, model.name, model.address, ascii(providers), *model.identity]

    def check(self, model: OutsideModel) -> None:
        """Refuses, before any work, a model that cannot answer these tasks."""
        require_deployed_agent(model, self._agents_config)

    @property
    def _agents_config(self) -> Config:
        """With no task to replay, the real agent runs them all, as in any other run."""
        if any(map(is_replay, self.tasks)):
            return self.config
        tasks = self.config.tasks.model_copy(update={"transcripts": None})
        return self.config.model_copy(update={"tasks": tasks})

    def _policy(
        self, name: str, source: str, config: Config, weights: object, policy_step: int
    ) -> _Model:
        @asynccontextmanager
        async def start(store: Store) -> AsyncIterator[_Started]:
            self.progress.say(f"Loading {source}.")
            folder = self.scratch / name
            RemoteRecord(folder).save(throwaway=True)
            backend = self.backends(config, folder)
            async with start_services(config, store, backend, self.agent, self.requests) as all_:
                yield _Started(all_, all_.policy, backend)

        conditions = conditions_of(self.config, self.identity)
        prompts = asdict(self.requests) if self.requests else config.model_options.model_dump()
        key = [conditions, config.model, weights, policy_step, prompts]
        validated = list(self._validated(policy_step, conditions, is_base=weights is None))
        return _Model(name, source, key, start, validated=validated)

    def _validated(self, policy_step: int, conditions: str, is_base: bool) -> Iterable[Trajectory]:
        """The rollouts of the run's own validations of these weights."""
        if self.run_dir is None or self.fresh:
            return
        with Store.read(self.run_dir) as store:
            if is_base and store.run().get("identity", {}).get("train.init_adapter"):
                return
            for each in store.evals():
                if (each.policy_step, each.conditions) == (policy_step, conditions):
                    yield from self._of_our_tasks(
                        store, store.rollouts(split="validation", step=each.step)
                    )

    def _of_our_tasks(
        self, store: Store, rollouts: Iterable[RolloutRecord]
    ) -> Iterable[Trajectory]:
        wanted = {task.id for task in self.tasks}
        ours = (each for each in rollouts if each.slot and each.slot.task_id in wanted)
        return (store.trajectory(each.id) for each in ours)

    async def _measure(self, model: _Model) -> Measured:
        with Store.open(self.kept_in / digest_of(model.key)) as store:
            if self.fresh:
                await store.set_run(fresh_since=time.time())
            filled = self._stored(model, store)
            missing = [place for place in self._places() if place not in filled]
            if missing:
                await store.add_tasks(self.tasks)
                work_ahead = {"name": model.name, "rollouts": len(missing), "since": time.time()}
                await store.set_run(measuring=work_ahead)
                async with model.start(store) as started:
                    work = self._run(model, started, missing)
                    watching = [started.backend.watch()] if started.backend else []
                    filled |= await first_of(work, *watching)
                    for alarm in started.services.take_alarms():
                        self.progress.warn(f"{model.name}: {alarm}")
            alone = _ran_alone(list(store.rollouts()))
        return self._measured(model, dict(sorted(filled.items())), alone)

    def _places(self) -> list[Place]:
        samples = range(self.config.eval.samples)
        return [(position, index) for position in range(len(self.tasks)) for index in samples]

    def _stored(self, model: _Model, store: Store) -> dict[Place, Filled]:
        rules = comparing(self.config.rules)
        since = store.run().get("fresh_since", 0)
        if is_remote(self.config):
            since = max(since, time.time() - _REMOTE_AGENT_SECONDS)

        def is_reusable(each: Trajectory) -> bool:
            is_fresh = each.rollout.started_at >= since
            return is_fresh and rules.counts(each) and not met_a_server_fault(each)

        positions = {task.id: position for position, task in enumerate(self.tasks)}
        stored = (
            ((positions[slot.task_id], slot.index), each)
            for each in (*model.validated, *self._of_our_tasks(store, store.rollouts()))
            if (slot := each.rollout.slot) and slot.index < self.config.eval.samples
        )
        kept = reusable_among(stored, is_reusable)
        if not kept or may_not_have_answered(list(kept.values())):
            return {}
        oldest = time.localtime(min(each.rollout.started_at for each in kept.values()))
        self.progress.say(
            f"{model.name}: {len(kept):,} of {len(self._places()):,} rollouts are stored, the "
            f"oldest from {time.strftime('%Y-%m-%d %H:%M', oldest)}. --fresh runs them again."
        )
        return {place: Filled(each, []) for place, each in kept.items()}

    async def _run(
        self, model: _Model, started: _Started, places: list[Place]
    ) -> dict[Place, Filled]:
        async def fill(place: Place) -> tuple[Place, Filled]:
            task = self.tasks[place[0]]
            where = Slot(task.id, self.split, 0, *place), started.policy
            executor, sampling = started.services.executor, self.config.eval_sampling
            filled = await executor.fill(task, sampling, lambda: where, model.outside)
            self.progress.rollout_done()
            return place, filled

        self.progress.phase(model.name, len(places))
        done: list[tuple[Place, Filled]] = []
        until = time.monotonic() + _ALONE_SECONDS
        for place in places[:_MOST_ALONE] if self.timed else ():
            done.append(await fill(place))
            if len(done) > 1 and time.monotonic() > until:
                break
        return dict(done + await all_of(map(fill, places[len(done) :])))

    def _measured(self, model: _Model, filled: dict[Place, Filled], alone: set[str]) -> Measured:
        rules = comparing(self.config.rules)
        attempts = {place: each.trajectory for place, each in filled.items()}
        failures = []
        for (position, _), each in filled.items():
            last = rules.failed(each.trajectory, self.tasks[position])
            failures += [*each.failures[:-1], last] if last else each.failures
        samples = {place: each for place, each in attempts.items() if rules.counts(each)}
        if not samples:
            raise RunError(explained(f"No rollout of {model.source} finished.", failures))
        for alarm in failure_alarms(failures):
            self.progress.warn(f"{model.name}: {alarm}")
        timed = (each.rollout for each in samples.values() if each.rollout.id in alone)
        seconds = [each.ended_at - each.started_at - each.waited for each in timed if each.ended_at]
        key = digest_of(model.key)
        return Measured(model.name, model.source, samples, attempts, failures, seconds, key)


def may_not_have_answered(trajectories: Collection[Trajectory]) -> bool:
    """Whether nothing shows that a model was reached: no call is recorded, and nothing is earned.

    An agent that records nothing may hide a missing key behind its lowest reward.
    """
    rewards = {sum(each.rollout.rewards or ()) for each in trajectories}
    is_unrecorded = not any(each.turns for each in trajectories)
    return is_unrecorded and len(rewards) == 1 and max(rewards) <= 0


def _ran_alone(rollouts: list[RolloutRecord]) -> set[str]:
    """The ids of those that overlapped no other, less the first, which pays for warming up."""
    spans = sorted(
        (each.started_at, each.ended_at or each.started_at, each.id) for each in rollouts
    )
    alone, busy_until = set(), 0.0
    for (started, ended, id_), following in zip(spans, [*spans[1:], None], strict=False):
        if busy_until and started >= busy_until and (following is None or following[0] >= ended):
            alone.add(id_)
        busy_until = max(busy_until, ended)
    return alone


def _with_train(config: Config, **changes: object) -> Config:
    return config.model_copy(update={"train": config.train.model_copy(update=changes)})
