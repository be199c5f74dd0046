"""`rftkit transcripts` on captured calls: feedback from a table, the summary, and deleting."""

import json
import re

import boto3
import moto
import pytest
from typer.testing import CliRunner

from rftkit import capture_id, record_feedback, rft_handler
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
    assert re.search(f"no captured call.*{late}", result.output)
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

    table, cost = command("summary", captured).stdout.split("\n\n")
    assert cost.startswith("Production's cost is unknown")
    assert [line.split() for line in table.splitlines()[1:]] == [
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


@pytest.mark.parametrize("place", ["captured/20200102", "a copy of that day", "."])
def test_feedback_is_stored_beside_its_call_or_refused(place, captured, tmp_path):
    today = chat({"prompt": "Hi"})
    flush()
    (file,) = captured.rglob("*.json")
    old, late, other = (f"{day}-{'a' * 24}" for day in ("20200102", "20200103", "20200104"))
    for folder in {captured / "20200102", tmp_path / place} - {tmp_path}:
        folder.mkdir()
        (folder / f"{old}.json").write_text(file.read_text().replace(today, old))
    table = tmp_path / "thumbs.csv"
    table.write_text(f"id,reward\n{old},1\n{late},1\n{other},0\n")

    result = command("feedback", tmp_path / place, table)

    assert "Stored feedback for 1 call." in result.stderr
    assert f"the call {late} is not here" in result.stderr
    (stored,) = tmp_path.rglob("*.feedback")
    assert stored.with_suffix(".json").exists()


def test_feedback_on_one_days_folder_waits_there_for_its_call(source, tmp_path):
    chat({"prompt": "Hi"})

    @rft_handler
    def handler(payload):
        (tmp_path / "a.csv").write_text(f"id,reward\n{capture_id()},1\n")
        command("feedback", f"{source}/{capture_id()[:8]}/", tmp_path / "a.csv")
        return chat(payload)

    id_ = handler({"prompt": "Ho"})
    assert rewards(source)[id_] == 1


def test_format_1_still_reads(captured):
    def call(prompt, cut_off):
        request = {"messages": [{"role": "user", "content": prompt}]}
        reply = [{"role": "assistant", "content": "Hello."}]
        named = {"api": "chat", "model": "prod", "served_by": "", "id": "", "extends": []}
        return {**named, "request": request, "reply": reply, "cut_off": cut_off}

    id_ = new_id()
    # A wrapped client in a wrapped model gave each call twice.
    calls = [call("Hi", False), call("Hi", False), call("Ho", True)]
    record = {"rftkit_capture": 1, "id": id_, "started_at": 1.0, "failed": False, "calls": calls}
    captured.mkdir()
    (captured / f"{id_}.json").write_text(json.dumps(record))

    (transcript,) = saved(captured, lambda _: None)
    assert [each["content"] for each in transcript.messages] == ["Hi", "Hello."]
    assert (transcript.id, transcript.model) == (id_, "prod")
