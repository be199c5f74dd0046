import asyncio
import math
import os
import sqlite3
import time
from contextlib import closing

import pytest

from rftkit.errors import RunError, UsageError
from rftkit.records import Credit, Eval, RolloutRecord, Slot, Status, Step, Task
from rftkit.store import Store


@pytest.fixture
def store(tmp_path):
    with Store.open(tmp_path / "a run?#%") as store:
        yield store


def add(recorder, rollout_id, slot=None):
    rollout = RolloutRecord(rollout_id, slot, 0, Status.PENDING, None, None, False, 1.0, None)
    return recorder.add_rollout(rollout, None)


async def test_records_read_back_as_written_after_reopening(store):
    task = Task("t'; DROP TABLE tasks; --", {"q": "é \ud83d \x00", "n": 10**30})
    step = Step(1, 1, 0.5, 2.0, 30, {7: "trained", 8: "flat"}, {"timeout": 1}, {"kl": math.inf})
    await store.set_run(status="running", config={"model": "m"})
    await store.set_run(status="finished")
    await store.add_tasks([task])
    await store.add_tasks([task])
    await asyncio.gather(add(store.recorder(), "a"), add(store.recorder(), "b"))
    await store.add_step(step, {"a": Credit(0.5, [1.0, 0.0])})
    await store.add_eval(Eval(0, 0, 0.1, 0.1, 10))
    await store.add_eval(Eval(0, 0, None, None, 10))
    await store.add_score("b", 0.0, {})
    store.close()
    with Store.open(store.run_dir) as again:
        assert again.run() == {"status": "finished", "config": {"model": "m"}}
        assert again.task(task.id) == task
        assert again.steps() == [step]
        assert again.evals() == [Eval(0, 0, None, None, 10)]
        assert [(r.consumed, r.credit, r.score, r.score_details) for r in again.rollouts()] == [
            (True, Credit(0.5, [1.0, 0.0]), None, None),
            (False, None, 0.0, {}),
        ]


async def test_unknown_ids_are_errors(store):
    for read in (store.task, store.trajectory):
        with pytest.raises(KeyError):
            read("nothing")
    with pytest.raises(KeyError):
        await store.add_score("nothing", 1.0, {})


async def test_rollouts_are_filtered_and_oldest_first_across_pages(store):
    recorder = store.recorder()
    slots = [Slot("t", "validation" if n % 3 else "train", n % 2, n % 5, n) for n in range(1300)]
    await asyncio.gather(*(add(recorder, f"r{slot.index}", slot) for slot in slots))
    assert [rollout.slot for rollout in store.rollouts()] == slots
    found = store.rollouts(split="train", step=0, group=0)
    assert [rollout.slot for rollout in found] == slots[::30]


async def test_a_reader_follows_a_live_run_and_cannot_write(store):
    await add(store.recorder(), "first")
    with Store.read(store.run_dir) as reader:
        unfinished = reader.rollouts()
        next(unfinished)
        await store.set_run(status="running")
        assert reader.run() == {"status": "running"}
        with pytest.raises(RuntimeError, match="opened for reading"):
            await reader.set_run(status="failed")


async def test_a_bad_write_is_undone_whole_and_spares_its_neighbours(store):
    step = Step(1, 1, None, 0.0, 0, {})
    writes = [
        store.set_run(a=1),
        store.add_step(step, {object(): Credit(0, 0)}),
        store.set_run(b=2),
    ]
    results = await asyncio.gather(*writes, return_exceptions=True)
    assert [result is None for result in results] == [True, False, True]
    assert (store.run(), store.steps()) == ({"a": 1, "b": 2}, [])


async def test_closing_finishes_queued_writes_and_refuses_more(store):
    queued = add(store.recorder(), "a")
    store.close()
    await queued
    with pytest.raises(RunError, match="closed"):
        await store.set_run(a=1)
    with Store.read(store.run_dir) as reader:
        assert [rollout.id for rollout in reader.rollouts()] == ["a"]


def test_a_second_writer_is_refused(store):
    with pytest.raises(UsageError, match="Another process is writing"):
        Store.open(store.run_dir)


@pytest.mark.parametrize("opening", [Store.open, Store.read])
def test_a_newer_format_is_refused(store, opening):
    store.close()
    with closing(sqlite3.connect(store.run_dir / "store.db")) as db:
        db.execute("PRAGMA user_version = 5")
    with pytest.raises(UsageError, match="newer rftkit"):
        opening(store.run_dir)


@pytest.mark.parametrize("opening", [Store.open, Store.read])
def test_someone_elses_file_is_left_alone(tmp_path, opening):
    path = tmp_path / "store.db"
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE customers (name)")
    for content in (path.read_bytes(), b"not a database" * 100):
        path.write_bytes(content)
        with pytest.raises(UsageError, match=r"store\.db"):
            opening(tmp_path)
        assert path.read_bytes() == content


def test_reading_what_is_not_a_run_creates_nothing(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(UsageError, match="is not a run"):
            Store.read(folder)
    assert list(tmp_path.iterdir()) == []


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
async def finished(store):
    await store.set_run(status="completed")
    await store.add_tasks(Task(str(n), {"prompt": "x" * 500}) for n in range(100))
    store.close()
    # An hour ago, since a file's clock is too coarse to tell this from what a test does next.
    os.utime(store.run_dir / "store.db", (time.time() - 3600,) * 2)
    return store.run_dir


def test_reading_a_finished_run_leaves_its_folder_as_it_is(finished):
    before = files_in(finished)
    with Store.read(finished) as reader:
        assert reader.run() == {"status": "completed"}
        assert files_in(finished) == before
    assert files_in(finished) == before


@pytest.mark.parametrize("ends_again", [False, True])
async def test_a_reader_follows_a_run_that_is_resumed(finished, ends_again):
    with Store.read(finished) as reader, Store.open(finished) as resumed:
        assert reader.run() == {"status": "completed"}
        await resumed.set_run(status="running")
        await resumed.add_tasks(Task(f"{n}b", {"prompt": "y" * 500}) for n in range(100))
        if ends_again:
            resumed.close()
        assert reader.run() == {"status": "running"}
        assert reader.task("99b").row == {"prompt": "y" * 500}


async def test_a_reader_that_may_not_write_follows_a_resumed_run(finished, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    finished.chmod(0o555)
    with Store.read(finished) as reader:
        assert reader.run() == {"status": "completed"}
        finished.chmod(0o755)
        with Store.open(finished) as resumed:
            await resumed.set_run(status="running")
            assert reader.run() == {"status": "running"}


async def test_a_linked_store_is_read_with_its_log(store, tmp_path):
    await store.set_run(status="running")
    (tmp_path / "store.db").symlink_to(store.run_dir / "store.db")
    with Store.read(tmp_path) as reader:
        assert reader.run() == {"status": "running"}


async def test_a_closed_reader_stays_closed(finished):
    (reader := Store.read(finished)).close()
    with Store.open(finished) as resumed:
        await resumed.set_run(status="running")
        with pytest.raises(RunError, match="closed"):
            reader.run()
