import json
import resource
import subprocess
import sys
import tracemalloc

import pyarrow.parquet as pq
import pytest

from rftkit.cli.export import export
from rftkit.errors import UsageError
from rftkit.export import parquet
from rftkit.records import Credit, Step, Task
from rftkit.store import Store
from tests.support.fake_vllm import Error
from tests.support.runtime import running

ROW = {"prompt": "Hi\n\ud83d", "answer": 2}
COMMAND = [sys.executable, "-m", "rftkit", "export"]


@pytest.fixture
async def run(tmp_path):
    """A live run of four two-turn rollouts: per-turn, whole, voided and no rewards."""
    async with running(tmp_path / "run") as h:
        await h.store.add_tasks([Task("task", ROW)])
        lives = [await h.open() for _ in range(4)]
        for live in lives * 2:
            await h.chat(live)
        h.vllm.script(Error())
        await h.chat(lives[2])
        for live, rewards in zip(lives, ([0.25, 0.5], [1.0], [0.0]), strict=False):
            await h.runtime.settle(live, rewards)
        await h.store.add_step(Step(4, 4, 1.0, 1.0, 7, {}), {lives[0].id: Credit(1.0, 0.0)})
        yield h


def exported(run, *flags):
    output = subprocess.run([*COMMAND, run.store.run_dir, *flags], capture_output=True, check=True)
    return [json.loads(line) for line in output.stdout.splitlines()]


async def test_jsonl_has_a_line_per_rollout(run):
    lines = exported(run, "--format", "jsonl")
    assert [(line["status"], line["rewards"], line["trained"]) for line in lines] == [
        ("reward_received", [0.25, 0.5], True),
        ("reward_received", [1.0], False),
        ("failed", [0.0], False),
        ("pending", None, False),
    ]
    first = lines[0]
    assert (first["task"], first["step"], first["split"]) == (ROW, 4, "train")
    assert lines[2]["cause"] == "upstream_error"
    for line, turn in zip(first["turns"], run.store.trajectory(first["id"]).turns, strict=True):
        for field in ("request", "response", "prompt_token_ids", "token_ids", "logprobs"):
            assert line[field] == getattr(turn, field)
        assert line["policy_step"] == 3


async def test_transitions_have_a_line_per_turn_and_no_reward_for_a_failure(run):
    lines = exported(run, "--format", "transitions")
    assert [line["reward"] for line in lines] == [0.25, 0.5, 0.0, 1.0, None, None, None, None]
    assert [line["done"] for line in lines] == [False, True] * 3 + [False, False]
    turn = run.store.trajectory(lines[0]["rollout_id"]).turns[0]
    for field in ("prompt_token_ids", "token_ids", "logprobs"):
        assert lines[0][field] == getattr(turn, field)


async def test_parquet_holds_what_jsonl_holds(run, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 1)
    await run.store.add_score(next(run.store.rollouts()).id, 0.5, {"explanation": "Fine."})
    export(run.store.run_dir, "jsonl", tmp_path / "out.jsonl")
    export(run.store.run_dir, "parquet", tmp_path / "out.parquet")

    rows = pq.read_table(tmp_path / "out.parquet").to_pylist()
    for record in [*rows, *(turn for row in rows for turn in row["turns"])]:
        for name in {"task", "score_details", "request", "response"} & set(record):
            record[name] = record[name] and json.loads(record[name])
    assert rows == list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines()))
    assert pq.ParquetFile(tmp_path / "out.parquet").num_row_groups == 4


async def test_the_outputs_extension_chooses_the_format(run, tmp_path):
    for name in ("out.jsonl", "out.PARQUET"):
        export(run.store.run_dir, output=tmp_path / name)
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_bytes().splitlines())) == exported(
        run
    )
    assert pq.read_table(tmp_path / "out.PARQUET").num_rows == 4


def test_an_empty_run_is_an_empty_table(tmp_path):
    Store.open(tmp_path).close()
    export(tmp_path, "parquet", tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet")
    assert (table.num_rows, table.column_names[0]) == (0, "id")


async def test_a_reader_that_stops_early_causes_no_error(run):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, run.store.run_dir], **pipes) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize("name", ["out.jsonl", "out.parquet"])
async def test_a_failed_export_leaves_the_earlier_one(run, tmp_path, name):
    output = tmp_path / "exports" / name
    output.parent.mkdir()
    output.write_text("earlier")
    result = subprocess.run(
        [*COMMAND, run.store.run_dir, "--output", output],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 1
    assert f"Could not write {output}" in result.stderr
    assert "Traceback" not in result.stderr
    assert [path.read_text() for path in output.parent.iterdir()] == ["earlier"]


async def test_replacing_keeps_links_modes_and_devices(run, tmp_path):
    private, link = tmp_path / "private", tmp_path / "out.jsonl"
    private.touch(mode=0o600)
    link.symlink_to(private)
    export(run.store.run_dir, output=link)
    assert (link.is_symlink(), private.stat().st_mode & 0o777) == (True, 0o600)
    lines = exported(run, "--format", "jsonl", "--output", "/dev/stdout")
    assert list(map(json.loads, private.read_bytes().splitlines())) == lines
    assert len(lines) == 4


async def test_bad_places_are_refused(run, tmp_path):
    folder = run.store.run_dir
    with pytest.raises(UsageError, match="is not a run"):
        export(tmp_path)
    with pytest.raises(UsageError, match="Could not write"):
        export(folder, output=tmp_path / "missing" / "out.jsonl")
    with pytest.raises(UsageError, match="Is a directory"):
        export(folder, "jsonl", tmp_path)
    with pytest.raises(UsageError, match="overwrite the run's store"):
        export(folder, "jsonl", folder / "store.db")


@pytest.mark.parametrize("format_", ["jsonl", "transitions"])
async def test_memory_does_not_grow_with_the_run(tmp_path, format_):
    async with running(tmp_path / "run") as h:
        for _ in range(100):
            await h.chat(await h.open(), [{"role": "user", "content": "x" * 20_000}])
    tracemalloc.start()
    try:
        export(tmp_path / "run", format_, tmp_path / "out.jsonl")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (tmp_path / "out.jsonl").stat().st_size / 4
