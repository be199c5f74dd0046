"""Parquet and the hub give the rows of the JSON Lines file that they were made from."""

import gzip
import json

import datasets
import pyarrow
import pyarrow.json
import pyarrow.parquet
import pytest

from rftkit.tasks import read_rows
from rftkit.transcripts import read_transcripts


def conversation(name, argument, as_text):
    properties = {argument: {"type": "string"}}
    tool = {"name": name, "parameters": {"type": "object", "properties": properties}}
    arguments = json.dumps({argument: "A7"}) if as_text else {argument: "A7"}
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
    messages = [
        {"role": "user", "content": f"Look up the {argument}."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "found"},
        {"role": "assistant", "content": "42"},
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": tool}]}


def by_arrow(lines, path):
    pyarrow.parquet.write_table(pyarrow.json.read_json(lines), path)


def by_datasets(lines, path):
    datasets.Dataset.from_json(str(lines), cache_dir=str(path.parent / "cache")).to_parquet(path)


def from_a_list(lines, path):
    rows = list(map(json.loads, lines.read_text().splitlines()))
    datasets.Dataset.from_list(rows).to_parquet(path)


def both_files(rows, write, folder):
    lines = folder / "t.jsonl"
    lines.write_text("\n".join(map(json.dumps, rows)))
    write(lines, folder / "t.parquet")
    return str(lines), str(folder / "t.parquet")


@pytest.mark.parametrize("write", [by_arrow, by_datasets, from_a_list])
def test_transcripts(write, tmp_path):
    rows = [conversation("track", "parcel", True), conversation("bill", "invoice", True)]
    lines, parquet = both_files(rows, write, tmp_path)
    expected = list(read_transcripts(lines, pytest.fail))
    assert len(expected) == 2
    assert list(read_transcripts(parquet, pytest.fail)) == expected

    (tmp_path / "t.gz").write_bytes(gzip.compress((tmp_path / "t.parquet").read_bytes()))
    assert list(read_transcripts(str(tmp_path / "t.gz"), pytest.fail)) == expected


@pytest.mark.parametrize("write", [by_arrow, by_datasets, from_a_list])
def test_tasks(write, tmp_path):
    rows = [
        {"prompt": "a", "wanted": {"parcel": "A7"}, "steps": [{"go": 1}], "hint": None},
        {"prompt": "b", "wanted": {"invoice": 3}, "steps": [{"stop": {"at": 2}}], "hint": "b"},
    ]
    assert read_rows(both_files(rows, write, tmp_path)[1]).rows == rows


def test_cells_of_mixed_types_and_the_nulls_beside_them(tmp_path):
    rows = [
        {"prompt": "a", "answer": {"x": None}, "limit": {"most": None}},
        {"prompt": "b", "answer": "plain text", "limit": {"most": 2}},
        {"prompt": "c", "answer": [1, "two"], "limit": {"most": 3}},
    ]
    assert read_rows(both_files(rows, by_datasets, tmp_path)[1]).rows == rows


def test_transcripts_from_the_hub(tmp_path, monkeypatch):
    # `datasets` looks for a name among the folders here before it asks the Hub.
    repository = tmp_path / "owner" / "talks"
    repository.mkdir(parents=True)
    rows = {
        "train": conversation("track", "parcel", True),
        "test": conversation("b", "parcel", True),
    }
    for split, row in rows.items():
        (repository / f"{split}.jsonl").write_text(json.dumps(row))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    for address, split in [("hf://owner/talks", "train"), ("hf://owner/talks?split=test", "test")]:
        (found,) = read_transcripts(address, pytest.fail)
        assert [found] == list(read_transcripts(f"owner/talks/{split}.jsonl", pytest.fail))
        assert found.source == f"{address}, row 1"
