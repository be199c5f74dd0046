"""Work follows what is asked: a sample of a large source, and few requests to S3."""

import json
from collections import Counter

import boto3
import moto
import pytest
from botocore.endpoint import Endpoint
from typer.testing import CliRunner

from rftkit.cli.app import app
from rftkit.errors import UsageError
from rftkit.sdk.capture.storage import CALL, FEEDBACK, name_of, new_id
from rftkit.tasks.settings import TranscriptSettings
from rftkit.transcripts.captured import CapturedCall
from rftkit.transcripts.choosing import Chooser, Criteria


def exchange(number):
    return [{"role": "user", "content": f"call {number}"}, {"role": "assistant", "content": "Hi."}]


def files_of(number, model="big", reward=None):
    """The name and content of each file of a captured call."""
    id_ = new_id()
    asked, reply = exchange(number)
    call = {"api": "chat", "model": model, "served_by": model, "id": "", "extends": []}
    call |= {"request": {"messages": [asked]}, "reply": [reply], "ending": "stop"}
    record = {"rftkit_capture": 2, "id": id_, "started_at": number + 1, "failed": False}
    yield name_of("calls", id_, CALL), json.dumps(record | {"calls": [call]})
    if reward is not None:
        yield name_of("calls", id_, FEEDBACK), json.dumps({"reward": reward})


@pytest.fixture(params=["captured", "lines"])
def save(request, tmp_path):
    """Saves a source from the model and the reward of each call, in the order of their times."""

    def as_captured(calls):
        for number, call in enumerate(calls):
            for name, content in files_of(number, *call):
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(content)
        return tmp_path / "calls"

    def as_lines(calls):
        rows = (
            {"messages": exchange(number), "model": model, "reward": reward}
            for number, (model, reward) in enumerate(calls)
        )
        (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / "t.jsonl"

    return as_captured if request.param == "captured" else as_lines


def choose(source, most=20, seed=0, **settings):
    said = []
    settings = TranscriptSettings(max_transcripts=most, **settings)
    chooser = Chooser(Criteria("warm_start", settings, None, seed), said.append)
    kept = chooser.read(source.name, source.parent)
    numbers = [int(each.messages[0]["content"].split()[1]) for each in kept]
    return numbers, "\n".join([*said, chooser.describe("Left out")])


def test_a_sample_is_of_the_good_ones_and_is_stated(save):
    source = save([("big", None)] * 200 + [("canary", None), ("big", 0), ("canary", 1)] * 30)

    numbers, said = choose(source)

    assert len(set(numbers)) == 20 and all(n < 200 or n % 3 == 1 for n in numbers)
    assert "sample of 20 of the 230 good transcripts, by train.seed = 0" in said
    assert "30 with a reward under 1" in said and "30 with no reward from another model" in said
    assert "210 outside the sample (warm_start.max_transcripts)" in said
    assert choose(source)[0] == numbers != choose(source, seed=1)[0]
    assert "sample" not in choose(source, most=230)[1]


def test_every_good_one_is_as_likely(save):
    source = save([("big", None)] * 30 + [("big", 1)] * 10)
    drawn = Counter(n // 10 for seed in range(100) for n in choose(source, 10, seed)[0])
    assert all(200 < drawn[quarter] < 300 for quarter in range(4))


def test_a_few_good_ones_among_many_are_all_found(save):
    source = save([("big", None)] * 200 + [("big", 1)] * 5)
    assert sorted(choose(source, require_reward=True)[0]) == [200, 201, 202, 203, 204]


def test_one_reward_anywhere_shows_the_scale(save):
    with pytest.raises(UsageError, match="The highest reward is 5"):
        choose(save([("big", 1)] * 200 + [("big", 5)]), most=2)


@pytest.mark.parametrize("save", ["captured"], indirect=True)
def test_the_first_model_is_known_by_all_calls_and_only_the_sample_is_translated(save, monkeypatch):
    source = save([("big", None)] * 40 + [("canary", None)] * 200)
    translated = []
    translate = CapturedCall.transcripts
    monkeypatch.setattr(
        CapturedCall, "transcripts", lambda *given: translated.append(1) or translate(*given)
    )
    numbers, _ = choose(source, most=3)
    assert len(numbers) == len(translated) == 3 and max(numbers) < 40


@pytest.fixture(scope="module")
def bucket():
    """The ids of the calls in s3://talks/calls, which take more than one page to list."""
    with moto.mock_aws():
        s3 = boto3.client("s3", region_name="us-east-1")
        s3.create_bucket(Bucket="talks")
        files = dict(
            file for n in range(550) for file in files_of(n, reward=1 if n < 500 else None)
        )
        for name, content in files.items():
            s3.put_object(Bucket="talks", Key=name, Body=content)
        yield sorted(name[-38:-5] for name in files if name.endswith(CALL))


@pytest.fixture
def requests_of(bucket, monkeypatch):
    sent = Counter()
    send = Endpoint.make_request

    def counting(endpoint, operation, request):
        sent[operation.name] += 1
        return send(endpoint, operation, request)

    def requests_of(*words):
        sent.clear()
        command = ["transcripts", *map(str, words)]
        return sent, CliRunner().invoke(app, command, catch_exceptions=False)

    monkeypatch.setattr(Endpoint, "make_request", counting)
    return requests_of


def test_reading_all_asks_for_each_object_once(requests_of):
    sent, result = requests_of("show", "s3://talks/calls")
    assert len(result.stdout.splitlines()) == 550
    assert sent == {"ListObjectsV2": 2, "GetObject": 1050}


@pytest.mark.parametrize("place", ["", "/DAY"])
def test_one_call_costs_few_requests(place, requests_of, bucket, tmp_path):
    source = "s3://talks/calls" + place.replace("DAY", bucket[0][:8])
    table = tmp_path / "t.csv"
    late = new_id()

    sent, result = requests_of("show", source, "--limit", 1)
    assert sent.total() <= 3 and json.loads(result.stdout)["id"] == bucket[0]

    table.write_text(f"id,reward\n{late},0\n")
    sent, result = requests_of("feedback", source, table, "--json")
    assert sent.total() <= 3 and json.loads(result.stdout) == {"unknown_ids": [late]}

    sent, result = requests_of("delete", source, late)
    assert sent.total() <= 5 and "Deleted 1 of 1" in result.stderr
