"""Filters and orders over rollouts."""

from dataclasses import replace

import pytest

from rftkit.records import Cause, Failure, RolloutRecord, Slot, Status
from rftkit.store import Store
from rftkit.store.queries import Filter

ENDINGS = {
    "tiny": {"rewards": [-1e-07]},
    "turns": {"rewards": [1.0, 0.5]},
    "judged": {"status": Status.READY},
    "failed": {"status": Status.FAILED, "rewards": [9.0], "failure": Failure(Cause.TIMEOUT, "")},
    "unscored": {"status": Status.READY},
    "open": {"status": Status.PENDING},
}


@pytest.fixture
async def queries(tmp_path):
    with Store.open(tmp_path) as store:
        recorder = store.recorder()
        for n, (id_, ending) in enumerate(ENDINGS.items()):
            slot = Slot(f"task {n % 2}", "train" if n else "validation", n // 2, n, 0)
            rollout = RolloutRecord(id_, slot, 0, Status.REWARD_RECEIVED, None, None, False, 0, 1)
            await recorder.add_rollout(rollout, None)
            await recorder.update_rollout(replace(rollout, **ending), {}, [])
        await store.add_score("judged", 0.25, {})
        yield store.queries()


@pytest.mark.parametrize(
    ("wanted", "ids"),
    [
        ({"among": 2}, "tiny turns"),
        ({"split": "train", "step": 0}, "turns"),
        ({"task_id": "task 1"}, "turns failed open"),
        ({"outcome": "rewarded"}, "tiny turns judged"),
        ({"outcome": "unrewarded"}, "failed unscored"),
        ({"outcome": "pending"}, "open"),
        ({"causes": ["timeout"]}, "failed"),
        ({"min_reward": 0}, "turns judged"),
        ({"min_reward": -1e-6, "max_reward": 1.25}, "tiny judged"),
    ],
)
async def test_filters(queries, wanted, ids):
    wanted = Filter(**{"among": queries.rollout_count(), **wanted})
    assert queries.ids(wanted, "oldest", 0, 10) == ids.split()
    assert queries.count(wanted) == len(ids.split())


async def test_a_failure_is_neither_the_highest_reward_nor_the_lowest(queries):
    assert queries.ids(Filter(6), "highest", 0, 3) == ["turns", "judged", "tiny"]
    assert queries.ids(Filter(6), "lowest", 1, 2) == ["judged", "turns"]
    assert [each.id for each in queries.rollouts(["turns", "tiny"])] == ["turns", "tiny"]
