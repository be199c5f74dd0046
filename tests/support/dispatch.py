"""A dispatcher before the real runtime and store, driven the way the training loop drives it."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from rftkit.dispatch import Accepted, AgentSettings, Assignment, Replied, create_dispatcher
from rftkit.records import Failure, Task
from tests.support.runtime import running, until

AGENTS = Path(__file__).parent / "hosted_agents"


@dataclass
class Ended:
    outcome: object
    rollout: object
    turns: list


class Rig:
    def __init__(self, harness, dispatcher, settings, folder):
        self.harness = harness
        self.dispatcher = dispatcher
        self.settings = settings
        self.folder = folder

    async def run(self, isolation_key=None, **row):
        live = self.live = await self.harness.open()
        runtime = self.harness.runtime
        assignment = Assignment(
            rollout_id=live.id,
            wire_id=live.wire_id,
            task=Task("task", {"prompt": "Hi", "folder": str(self.folder), **row}),
            sampling=live.sampling,
            model_name="policy",
            job_arn=runtime.job_arn,
            endpoint=runtime.url,
            timeout=self.settings.timeout,
            isolation_key=isolation_key,
            call_key=live.call_key,
            replies=lambda: [turn.reply for turn in self.harness.turns(live)],
        )
        outcome = None
        try:
            async with self.dispatcher.dispatch(assignment) as outcome:
                if isinstance(outcome, Accepted):
                    await live.closed()
        finally:
            rollout = await runtime.settle(
                live,
                rewards=outcome.rewards if isinstance(outcome, Replied) else None,
                failure=outcome if isinstance(outcome, Failure) else None,
                metrics=outcome.metrics if isinstance(outcome, Replied) else None,
            )
        return Ended(outcome, rollout, self.harness.turns(live))

    async def begin(self, **row):
        """Start a rollout, and return its task once the agent has it."""
        before = len(self.traces("started"))
        task = asyncio.create_task(self.run(**row))
        await until(lambda: len(self.traces("started")) > before or task.done())
        assert not task.done(), task.result()
        return task

    def traces(self, name):
        """The ids of the processes in which the agent reached that point."""
        path = self.folder / name
        return [int(pid) for pid in path.read_text().split()] if path.exists() else []

    def release(self):
        (self.folder / "release").touch()


@asynccontextmanager
async def rigged(folder, root=AGENTS, agent=None, runtime=None, **table):
    settings = AgentSettings(**table)
    dispatcher = create_dispatcher(settings, root=root, agent=agent)
    async with running(folder / "run", **runtime or {}) as harness:
        rig = Rig(harness, dispatcher, settings, folder)
        await dispatcher.start(harness.runtime.url)
        try:
            yield rig
        finally:
            await dispatcher.close()
            rig.release()


async def start(root=AGENTS, agent=None, endpoint="http://127.0.0.1:9", **table):
    """Start a dispatcher and close it again, for the sake of what it raises."""
    dispatcher = create_dispatcher(AgentSettings(**table), root=root, agent=agent)
    try:
        await dispatcher.start(endpoint)
    finally:
        await dispatcher.close()


async def cancel(task):
    task.cancel()
    await asyncio.wait([task], timeout=30)
    assert task.cancelled()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
