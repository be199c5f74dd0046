import random
import sqlite3
from contextlib import closing

import pytest

from rftkit.errors import RunError
from rftkit.records import RolloutRecord, Status, Turn
from rftkit.store import Store, turns


def conversation(seed, count, *, window=None, tokens=300):
    """Turns that each add random text to a history, of which `window` messages are kept."""
    rng = random.Random(seed)

    def said(role):
        ids = [rng.randrange(150_000) for _ in range(tokens)]
        return {"role": role, "content": " ".join(f"{id_:x}" for id_ in ids)}, ids

    system, history = said("system"), []
    for _ in range(count):
        history.append(said("user"))
        shown = [system, *history[-(window or len(history)) :]]
        history.append(said("assistant"))
        message, ids = history[-1]
        yield Turn(
            request={"model": "m", "messages": [message for message, _ in shown]},
            response={"choices": [{"message": message}]},
            prompt_token_ids=[id_ for _, ids in shown for id_ in ids],
            token_ids=ids,
            logprobs=[-rng.expovariate(1) for _ in ids],
            policy_step=0,
            started_at=rng.random(),
            ended_at=rng.random(),
        )


def with_sub_agents(seed, count):
    agents = [conversation(seed + n, count, tokens=100) for n in range(2)]
    return (next(agents[n % 2]) for n in range(count))


async def begin(store, rollout_id="r"):
    recorder = store.recorder()
    rollout = RolloutRecord(rollout_id, None, 0, Status.PENDING, None, None, False, 1.0, None)
    await recorder.add_rollout(rollout, None)
    return recorder


async def disk_used(folder, history):
    Store.open(folder).close()
    empty, history = (folder / "store.db").stat().st_size, list(history)
    with Store.open(folder) as store:
        recorder = await begin(store)
        for number, turn in enumerate(history, 1):
            await recorder.add_turn("r", number, turn, b"")
        assert store.trajectory("r").turns == history
    return sum(path.stat().st_size for path in folder.iterdir()) - empty


@pytest.mark.parametrize(
    "history",
    [conversation, lambda seed, count: conversation(seed, count, window=40), with_sub_agents],
    ids=["growing", "sliding window", "sub-agents"],
)
async def test_disk_grows_with_new_tokens_and_not_with_context(tmp_path, history):
    short = await disk_used(tmp_path / "short", history(1, 10))
    long = await disk_used(tmp_path / "long", history(1, 100))
    print(f"{long / short:.1f} times the disk: {long} and {short} bytes")
    assert long <= 15 * short


async def test_a_rollout_pushed_out_of_memory_is_still_stored_as_differences(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_CACHE_BYTES", 0)
    history = list(conversation(2, 12))
    with Store.open(tmp_path) as store:
        await begin(store, "a")
        recorder = await begin(store, "b")
        for number, turn in enumerate(history, 1):
            for rollout_id in "ab":
                await recorder.add_turn(rollout_id, number, turn, b"")
        assert store.trajectory("a").turns == store.trajectory("b").turns == history
    with closing(sqlite3.connect(tmp_path / "store.db")) as db:
        sizes = [size for (size,) in db.execute("SELECT length(body) FROM turns")]
    assert sizes[-1] < 1.5 * sizes[2]


async def test_turns_come_back_in_call_order_without_the_unreceived(tmp_path):
    first, second, third = conversation(3, 3)
    with Store.open(tmp_path) as store:
        recorder = await begin(store)
        for number, turn in ((2, second), (3, third), (1, first)):
            await recorder.add_turn("r", number, turn, b"")
        await recorder.mark_unreceived("r", 2)
        assert store.trajectory("r").turns == [first, third]


async def test_a_damaged_turn_is_an_error_and_never_wrong_tokens(tmp_path):
    with Store.open(tmp_path) as store:
        await (await begin(store)).add_turn("r", 1, next(conversation(4, 1)), b"")
        with closing(sqlite3.connect(tmp_path / "store.db")) as db, db:
            body = bytearray(db.execute("SELECT body FROM turns").fetchone()[0])
            body[len(body) // 2] ^= 1
            db.execute("UPDATE turns SET body = ?", [body])
        with pytest.raises(RunError, match="damaged"):
            store.trajectory("r")
