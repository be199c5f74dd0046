"""`rftkit transcripts` on captured calls: feedback from a table, the summary, and deleting."""

import json

import boto3
import moto
import pytest
from typer.testing import CliRunner

from rftkit import record_feedback
from rftkit.cli.app import app
from rftkit.errors import UsageError
from rftkit.sdk.capture.storage import new_id
from tests.support.capturing import captured, chat, flush, saved

__all__ = ["captured"]


def command(*words):
    flush()
    return CliRunner().invoke(app, ["transcripts", *map(str, words)], catch_exceptions=False)


def rewards(source):
    return {each.id: each.reward for each in saved(source)}


@pytest.fixture(params=["folder", "s3"])
def source(request, captured, monkeypatch):
    if request.param == "folder":
        yield captured
        return
    with moto.mock_aws():
        boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="talks")
        monkeypatch.setenv("RFT_CAPTURE", "s3://talks/captured/")
        yield "s3://talks/captured"


def test_from_capture_to_feedback_and_deletion(source, tmp_path):
    good, bad, unrated = (chat({"prompt": text}) for text in ("good", "bad", "unrated"))
    record_feedback(good, 0)
    late, table = new_id(), tmp_path / "thumbs.csv"
    table.write_text(f"id,reward\n{good},1\n{bad},1\n{bad},0\n{late},1\n../x,1\n{unrated},\n")

    result = command("feedback", source, table)
    assert "line 6: skipped, as '../x' is unknown" in result.stderr
    assert "line 7: skipped, as its reward" in result.stderr
    assert f"no captured call: 1 ({late})" in result.stdout
    assert rewards(source) == {good: 1, bad: 0, unrated: None}
    shown = [json.loads(line) for line in command("show", source).stdout.splitlines()]
    assert {(row["id"], row["model"]) for row in shown} == {(k, "prod") for k in rewards(source)}

    command("delete", source, good, late)
    assert rewards(source) == {bad: 0, unrated: None}
    assert json.loads(command("summary", source, "--json").stdout)["unknown_ids"] == []
    with pytest.raises(UsageError, match=f"no call with the id {good}"):
        command("delete", source, good)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "\ufeffID;Reward;note\r\n {} ;0,5;é\r\n"),
        ("a.tsv", "Exported today\n\nreward\tid\n0.5\t{}\n"),
        ("a.jsonl", '{{"id": "{}", "reward": 0.5}}'),
    ],
)
def test_a_table_as_people_save_it(captured, tmp_path, name, text):
    id_ = chat({"prompt": "Hi"})
    (tmp_path / name).write_text(text.format(id_))
    command("feedback", captured, tmp_path / name)
    assert rewards(captured) == {id_: 0.5}

    (tmp_path / "b.csv").write_text(f"id,reward\n{id_},\N{MINUS SIGN}1\n")
    command("feedback", captured, tmp_path / "b.csv")
    assert rewards(captured) == {id_: -1}


@pytest.mark.parametrize("text", ["", "id,score\n{},1\n", "{},1\n", "id;reward\n{};1,000\n"])
def test_a_table_without_rewards_is_refused(captured, tmp_path, text):
    id_ = chat({"prompt": "Hi"})
    (tmp_path / "a.csv").write_text(text.format(id_))
    with pytest.raises(UsageError, match=r"`id`.*`reward`"):
        command("feedback", captured, tmp_path / "a.csv")
    assert rewards(captured) == {id_: None}


def test_the_summary_gives_each_model_with_its_interval(captured):
    given = {"big": [1] * 18 + [0] * 2, "canary": [1] * 5, "stars": [2, 4], "thumbs": [-1] * 5}
    for model, values in given.items():
        for value in values:
            record_feedback(chat({"prompt": "Hi", "model": model}), value)
    chat({"prompt": "Hi", "model": "big"})

    assert [line.split() for line in command("summary", captured).stdout.splitlines()[1:]] == [
        ["big", "21", "0", "20", "0.900", "(0.699", "to", "0.972)"],
        ["canary", "5", "0", "5", "1.000", "(0.566", "to", "1.000)"],
        ["stars", "2", "0", "2", "3.000", "(-9.706", "to", "15.706)"],
        ["thumbs", "5", "0", "5", "-1.000", "(-1.000", "to", "-0.131)"],
    ]


def test_one_day_or_one_file_keeps_its_feedback(captured):
    record_feedback(id_ := chat({"prompt": "Hi"}), 0)
    flush()
    (file,) = captured.rglob("*.json")
    assert rewards(file) == rewards(file.parent) == {id_: 0}


def test_what_cannot_be_read_is_named_and_a_newer_format_refused(captured):
    image = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    good, cut, pictured = (chat({"prompt": each}) for each in ("Hi", "Ho", image))
    flush()
    file, warnings = next(captured.rglob(f"{cut}.json")), []
    file.write_text(file.read_text()[:50])
    assert [each.id for each in saved(captured, warnings.append)] == [good]
    assert {cut, pictured} == {each.partition(".json: skipped")[0][-33:] for each in warnings}

    file.write_text('{"rftkit_capture": 3}')
    with pytest.raises(UsageError, match="newer rftkit"):
        saved(captured, warnings.append)
