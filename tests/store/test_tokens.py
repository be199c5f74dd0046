"""Turns share their repeated prompts and messages, and still read as plain lists."""

import pickle
import random

import pytest

from rftkit.records import RolloutRecord, Status, Turn
from rftkit.store import Store
from rftkit.store.tokens import TokenIds


@pytest.mark.parametrize("length", [0, 1, 255, 256, 257, 512, 700])
def test_it_reads_as_the_list_that_it_was_made_from(length):
    ids = random.Random(length).choices(range(200_000), k=length)
    tokens = TokenIds.of(ids)
    assert (tokens, len(tokens), list(tokens), tokens[3:-2]) == (ids, length, ids, ids[3:-2])
    assert [tokens[n] for n in range(-length, length)] == ids * 2
    with pytest.raises(IndexError):
        tokens[length]
    longer = tokens.followed_by(range(300))
    assert longer == TokenIds.of([*ids, *range(300)]) == tokens + list(range(300))
    assert longer.startswith(tokens) and tokens.startswith(tokens)
    assert not tokens.startswith(longer)
    for place in {0, length - 1} if ids else ():
        assert not longer.startswith(TokenIds.of([*ids[:place], ids[place] + 1, *ids[place + 1 :]]))


async def test_ten_times_the_turns_take_about_ten_times_the_bytes(tmp_path):
    async def size(store, count):
        rng, name, recorder = random.Random(0), str(count), store.recorder()
        rollout = RolloutRecord(name, None, 0, Status.PENDING, None, None, False, 0, None)
        await recorder.add_rollout(rollout, None)
        messages, prompt, written = [], [], []
        for number in range(1, count + 1):
            messages = [*messages, {"role": "user", "content": rng.randbytes(600).hex()}]
            prompt = prompt + rng.choices(range(50_000), k=403)
            written.append(Turn({"messages": messages}, {}, prompt, [1], [-1.0], 0, 0.0, 0.0))
            await recorder.add_turn(name, number, written[-1], b"")
        turns = store.trajectory(name).turns
        sent = pickle.dumps(turns)
        assert turns == written == pickle.loads(sent)
        return len(sent)

    with Store.open(tmp_path) as store:
        assert await size(store, 100) < 12 * await size(store, 10)
