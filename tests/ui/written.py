"""A run that a test writes through the real store, to put it in an exact state at an exact time."""

import asyncio
import itertools
import time
from dataclasses import replace
from statistics import fmean

from rftkit.records import Eval, RolloutRecord, Slot, Status, Step, Task, Turn
from rftkit.store import Store
from tests.ui.support import finish


class Written:
    """It is live until `kill` or `complete`, since its store is open."""

    def __init__(self, folder):
        self.store, self._numbers = Store.open(folder), itertools.count()
        self.set(status="collecting", started_at=time.time())
        self.set(config={"model": "written", "train": {"steps": 500}})

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.store.close()

    def set(self, **fields):
        finish(self.store.set_run(**fields))

    def kill(self):
        self.store.close()

    def complete(self):
        self.set(status="completed", ended_at=time.time())
        self.store.close()

    def rollouts(self, rewards, split="train", step=1):
        """One group for each reward, or a pending rollout for None. Returns their ids."""

        async def add_all():
            return await asyncio.gather(
                *(self._add(split, step, group, each) for group, each in enumerate(rewards))
            )

        return finish(add_all())

    def steps(self, numbers, **metrics):
        async def add_all():
            steps = (Step(n, n, 0.5, 1, 10, {}, metrics=metrics) for n in numbers)
            await asyncio.gather(*(self.store.add_step(step, {}) for step in steps))

        finish(add_all())

    def conversation(self, *exchanges):
        """One rollout, with a turn for each list of messages and its reply. Returns its id."""
        (id_,) = self.rollouts([1])

        async def add_all():
            for number, (messages, reply) in enumerate(exchanges, 2):
                choice = {"message": {"role": "assistant", **reply}, "finish_reason": "stop"}
                turn = Turn({"messages": messages}, {"choices": [choice]}, [1], [2], [-1], 1, 0, 1)
                await self.store.recorder().add_turn(id_, number, turn, b"")

        finish(add_all())
        return id_

    def validation(self, step, rewards):
        self.rollouts(rewards, "validation", step)
        success = fmean(reward >= 1 for reward in rewards)
        finish(self.store.add_eval(Eval(step, step, fmean(rewards), success, len(rewards))))

    async def _add(self, split, step, group, reward):
        recorder, id_ = self.store.recorder(), f"id-{next(self._numbers):05}"
        task = Task(f"{split}-{group}", {"prompt": f"Question {group}"})
        slot = Slot(task.id, split, step, group, 0)
        rollout = RolloutRecord(
            id_, slot, step, Status.PENDING, None, None, False, time.time(), None
        )
        await asyncio.gather(recorder.add_rollout(rollout, None), self.store.add_tasks([task]))
        request = {"messages": [{"role": "user", "content": task.row["prompt"]}]}
        reply = {"role": "assistant", "content": f"Worth {reward}."}
        response = {"choices": [{"message": reply, "finish_reason": "stop"}]}
        await recorder.add_turn(id_, 1, Turn(request, response, [1], [2], [-1], step, 0, 1), b"")
        if reward is not None:
            ended = {"status": Status.REWARD_RECEIVED, "rewards": [reward], "ended_at": time.time()}
            await recorder.update_rollout(replace(rollout, **ended), {}, [])
        return id_
