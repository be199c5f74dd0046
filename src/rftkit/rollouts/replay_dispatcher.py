"""The dispatcher of a run that replays transcripts."""

from contextlib import AsyncExitStack
from pathlib import Path

from rftkit.dispatch import AgentSettings, Assignment, Dispatcher, create_dispatcher
from rftkit.dispatch.outcomes import Outcome
from rftkit.tasks.agents.built_in import replayer
from rftkit.tasks.agents.replay import is_replay


class ReplayDispatcher(Dispatcher):
    """Replays tasks in the trainer's process. Those of a validation file go to the real `agent`."""

    def __init__(self, root: Path, has_judge: bool, agent: Dispatcher | None) -> None:
        super().__init__(AgentSettings(), root)
        self._replayer = create_dispatcher(self._settings, root=root, agent=replayer(has_judge))
        self._agent = agent

    async def _start(self, endpoint: str) -> None:
        for each in filter(None, (self._replayer, self._agent)):
            self._resources.push_async_callback(each.close)
            await each.start(endpoint)
        if self._agent:
            self.capacity, self.spare_workers = self._agent.capacity, self._agent.spare_workers

    async def _run(self, assignment: Assignment, cleanup: AsyncExitStack) -> Outcome:
        host = self._agent if self._agent and not is_replay(assignment.task) else self._replayer
        return await cleanup.enter_async_context(host.dispatch(assignment))
