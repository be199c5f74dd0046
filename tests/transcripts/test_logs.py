"""Logs and traces: what is joined, what is rated, and what is not learned."""

import gzip
import json

import boto3
import moto
import pandas
import pytest

from rftkit.errors import UsageError
from rftkit.transcripts import read_transcripts
from tests.support.conversations import (
    ANSWER,
    ARGUMENTS,
    ASKED,
    CALLING,
    FUNCTION,
    MESSAGES,
    RESULT,
    SPEC,
    SYSTEM,
    TOOLS,
    command,
    meaning,
    read,
    write,
)
from tests.support.logged_calls import (
    LOGS,
    PARTS,
    batched,
    both,
    completion,
    converse,
    genai,
    generation,
    invocation,
    pair,
    run,
    score,
    span,
)


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_the_conversation_in_any_order_and_across_files(tmp_path, name):
    [expected], _ = read(tmp_path / "t.jsonl", {"messages": MESSAGES, "tools": TOOLS})
    for number, row in enumerate(reversed(LOGS[name])):
        write(tmp_path / "logs" / f"{number}.json", row)
    for source in (write(tmp_path / "t.jsonl", *LOGS[name]), tmp_path / "logs"):
        [found], warnings = read(source)
        assert (meaning(found), found.model, warnings) == (meaning(expected), "big-1", [])


def test_the_response_is_learned_and_not_the_replies_before_it(tmp_path):
    history = [ASKED, {**ANSWER, "content": "No."}, ASKED]
    responses = [completion(ANSWER), ANSWER, "Yes."]
    rows = [{"messages": history, "response": each} for each in responses]
    rows.append({"messages": [*history, ANSWER], "response": completion(ANSWER)})
    found, _ = read(tmp_path / "t.jsonl", *rows)
    assert [(each.replies, each.messages[-1]) for each in found] == [([3], ANSWER)] * 4


def test_calls_with_no_trace_are_joined_so_that_a_failed_call_is_history(tmp_path):
    failure = {**RESULT, "content": "Error: no such city"}
    rows = [pair(MESSAGES[:2], CALLING), pair([*MESSAGES[:3], failure], ANSWER, reward=1)]
    rows.append(pair([SYSTEM, {**ASKED, "content": "Snow?"}], CALLING))
    [joined, other], _ = read(tmp_path / "t.jsonl", *rows)
    assert (joined.replies, joined.reward, joined.usage["prompt_tokens"]) == ([4], 1, 20)
    assert (other.replies, other.reward) == ([2], None)


def test_a_rating_is_not_spread_to_other_answers(tmp_path):
    later = [ASKED, ANSWER, ASKED]
    rows = [pair([ASKED], ANSWER, reward=0), pair(later, ANSWER), pair(later, ANSWER, reward=1)]
    found, _ = read(tmp_path / "t.jsonl", *rows)
    assert [(each.replies, each.reward) for each in found] == [([1], 0), ([3], None), ([3], 1)]


def test_a_call_that_was_logged_twice_is_learned_once(tmp_path):
    outer = generation([ASKED], ANSWER, id="outer", endTime="2025-01-01T00:00:09Z")
    inner = generation([ASKED], ANSWER, startTime="2025-01-01T00:00:02Z")
    assert len(read(tmp_path / "t.jsonl", outer, inner, inner)[0]) == 1


START = {"type": "message_start", "message": {"model": "big-1", "content": []}}
BLOCK = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Y"}}
DELTA = {"type": "content_block_delta", "index": 0, "delta": {"text": "es."}}
END = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}


@pytest.mark.parametrize("definitions", [TOOLS, {"tools": TOOLS}, [SPEC]])
def test_tools_that_were_not_logged_may_lie_beside_the_log(tmp_path, definitions):
    rows = both(lambda history, reply: generation(history, reply, input=history))
    write(tmp_path / "log.jsonl", *rows)
    write(tmp_path / "tools.json", definitions)
    [found], warnings = read(tmp_path)
    assert (found.tools, found.replies, warnings) == (TOOLS, [2, 4], [])


def test_a_logged_stream_is_joined(tmp_path):
    row = invocation({"messages": [ASKED]}, [START, BLOCK, DELTA, END])
    assert read(tmp_path / "t.jsonl", row)[0][0].messages == [ASKED, ANSWER]


GUARDED = {"type": "message_stop", "amazon-bedrock-guardrailAction": "INTERVENED"}
CUT = {"finish_reason": "MAX_TOKENS"}
LOGGED = {"request": {"messages": [ASKED]}, "response": "Try later."}
BATCH = batched([ASKED], ANSWER)
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
TRACE = {"id": "t1", "timestamp": "2025-01-01", "bookmarked": False}
ROOT = {"id": "root", "traceId": "t1", "type": "SPAN", "startTime": "2025-01-01", "level": "ERROR"}


@pytest.mark.parametrize(
    ("rows", "reason"),
    [
        ([pair([ASKED], ANSWER, "length")], "cut off"),
        ([pair([ASKED], ANSWER, None)], "not finished"),
        ([pair([ASKED], {**ANSWER, "refusal": "No."})], "refused"),
        ([converse(3, "guardrail_intervened")], "refused"),
        ([invocation({"messages": [ASKED]}, [START, BLOCK])], "not finished"),
        ([generation([ASKED], ANSWER, modelParameters={"max_tokens": 2})], "cut off"),
        ([generation([ASKED], ANSWER), ROOT], "ended in an error"),
        ([generation([ASKED], '[{"toolCallId": "1"}]')], "in no form that is read"),
        ([generation([ASKED], None)], "response was not logged"),
        ([generation([ASKED], ANSWER, input='[{"role": "us')], "cut short"),
        ([generation(MESSAGES[2:4], ANSWER)], "only the end of its history"),
        ([generation([ASKED], CALLING, input=[ASKED])], "does not have their definitions"),
        ([pair([{**ASKED, "content": "redacted-by-litellm"}], ANSWER)], "redacted"),
        ([{"messages": [ASKED, ANSWER, ASKED], "response": None}], "response is empty"),
        ([pair([IMAGE], ANSWER)], "only text"),
        (LOGS["responses"][1:], "`previous_response_id` that is not in the source"),
        ([pair([ASKED], ANSWER, reward="good")], "must be a number"),
        ([invocation({"inputText": "Hi"}, {"results": []})], "not logged"),
        ([invocation({"messages": [ASKED]}, [START, BLOCK, DELTA, END, GUARDED])], "refused"),
        ([invocation({"messages": [ASKED]}, completion(ANSWER) | GUARDED)], "refused"),
        (
            [generation([ASKED], {"type": "ai", "content": "Y", "response_metadata": CUT})],
            "cut off",
        ),
        ([LOGGED | {"status_code": 429}], "is an error"),
        ([LOGGED | {"error": "timeout"}], "is an error"),
        ([LOGGED | {"response": {"status_code": 500, "body": "Down."}}], "is an error"),
        ([LOGGED | {"finish_reason": "length"}], "cut off"),
        ([LOGGED | {"train": False}], "masked"),
        ([LOGGED | {"response": ANSWER | {"weight": 0}}], "masked"),
        (BATCH[:1], "half of a batch's call"),
        (BATCH[1:], "half of a batch's call"),
        ([BATCH[0], {"custom_id": "1", "error": {"message": "Expired."}}], "is an error"),
        ([*BATCH, *batched([ASKED | {"content": "Snow?"}], ANSWER)], "several requests"),
        ([run(), run(id="r1", run_type="chain", status="error")], "ended in an error"),
        (
            [
                generation(
                    [ASKED],
                    ANSWER,
                    usageDetails={"input": "4", "output": "2"},
                    modelParameters='{"max_tokens": 2}',
                )
            ],
            "cut off",
        ),
        ([{"resourceSpans": [3]}], "is not as in"),
        ([span({"gen_ai.operation.name": "chat"})], "not logged"),
    ],
)
def test_what_is_not_known_to_be_good_is_skipped_with_its_reason(tmp_path, rows, reason):
    [found], [warning] = read(tmp_path / "t.jsonl", *rows, pair([SYSTEM, ASKED], ANSWER))
    assert found.messages == [SYSTEM, ASKED, ANSWER]
    assert "line 1: skipped" in warning
    assert reason in warning


@moto.mock_aws
def test_bedrocks_large_bodies_are_read_from_beside_the_log():
    row = converse(3, "end_turn")
    body = row["input"].pop("inputBodyJson")
    row["input"]["inputBodyS3Path"] = "s3://first-home/logs/00/data/r1_input.json.gz"
    lost = row | {"input": {"inputBodyS3Path": "s3://first-home/logs/00/data/r2_input.json.gz"}}
    s3 = boto3.client("s3", region_name="us-east-1")
    s3.create_bucket(Bucket="copy")
    for key, rows in {"log.json.gz": [row, lost], "data/r1_input.json.gz": [body]}.items():
        text = "\n".join(map(json.dumps, rows))
        s3.put_object(Bucket="copy", Key=f"00/{key}", Body=gzip.compress(text.encode()))
    [found], [warning] = read("s3://copy")
    assert found.replies == [4]
    assert "line 2: skipped, as its body is in a file of its own" in warning


@pytest.mark.parametrize(
    ("scores", "wanted", "reward"),
    [
        ([score(0), score(0.9, "toxicity"), score(1, "brevity")], None, 0),
        ([score(0.5, "resolved")], None, 0.5),
        ([score(1, timestamp="2025-01-02"), score(0, timestamp="2025-01-01")], None, 1),
        ([score(1), score(0, observationId="t1-1")], None, 0),
        ([score(0, dataType="CATEGORICAL", stringValue="thumbs_up")], None, 1),
        ([score(0, trace=None, sessionId="s1")], None, 0),
        ([score(0, authorUserId="a"), score(1, authorUserId="b")], None, 0),
        ([{"traceId": "t1", "name": "thumbs", "value": 0}], None, 0),
        ([score(0, "output", dataType="CORRECTION")], None, None),
        ([score(False, trace=None, subject={"kind": "trace", "id": "t1"})], None, 0),
        ([score(0, trace=None, subject={"kind": "observation", "id": "t1-1"})], None, 0),
        ([score(0, trace=None, subject={"kind": "session", "id": "s1"})], None, 0),
        ([TRACE | {"user-feedback": [0], "tags": ["good"], "other": None}], None, 0),
        ([TRACE | {"session_id": "s2"}, score(0, trace=None, sessionId="s2")], None, 0),
        ([score(0, trace="t2")], None, None),
        ([score(0), score(0.25, "toxicity")], "-toxicity", 0.75),
        ([score(0)], "none", None),
    ],
)
def test_a_score_becomes_the_reward(tmp_path, scores, wanted, reward):
    write(tmp_path / "observations" / "1.jsonl", generation([ASKED], ANSWER, sessionId="s1"))
    write(tmp_path / "scores" / "1.jsonl", *scores)
    [found], _ = read(tmp_path, reward_from=wanted)
    assert (found.id, found.reward, found.usage["prompt_tokens"]) == ("t1", reward, 10)


def test_an_evaluation_event_is_a_score(tmp_path):
    row = genai(PARTS[:1], PARTS[3], "1")
    values = {"name": {"stringValue": "correct"}, "score.value": {"doubleValue": 0.5}}
    fields = [{"key": f"gen_ai.evaluation.{key}", "value": value} for key, value in values.items()]
    [own] = row["resourceSpans"][0]["scopeSpans"][0]["spans"]
    own["events"] = [{"name": "gen_ai.evaluation.result", "attributes": fields}]
    assert read(tmp_path / "t.json", row)[0][0].reward == 0.5


@pytest.mark.parametrize("names", [["toxicity"], ["latency_ms"], ["brevity", "accuracy"]])
def test_a_score_that_may_not_mean_good_is_not_guessed_at(tmp_path, names):
    rows = [generation([ASKED], ANSWER), *(score(1, name) for name in names)]
    shown = command("show", write(tmp_path / "t.jsonl", *rows))
    assert "reward" not in json.loads(shown.stdout)
    assert f"the scores {names[0]} (1)" in shown.stderr
    with pytest.raises(UsageError, match=f"no score named 'other'. It has {names[0]}"):
        read(tmp_path / "t.jsonl", reward_from="other")


def test_a_log_with_no_chat_says_what_it_holds(tmp_path):
    rows = [invocation({}, {}, errorCode="ThrottlingException"), span({"http.method": "GET"})]
    with pytest.raises(UsageError, match="1 model calls that failed, 1 spans that are not"):
        list(read_transcripts(str(write(tmp_path / "t.jsonl", *rows)), pytest.fail))


def test_a_score_that_names_nothing_is_not_lost_in_silence(tmp_path):
    _, [warning] = read(tmp_path / "t.jsonl", generation([ASKED], ANSWER), score(0, trace=None))
    assert "user-feedback (a score that does not say what it rates)" in warning


@pytest.mark.parametrize(
    "target",
    [{"run_id": "r1"}, {"run_id": "r3"}, {"run_id": None, "feedback_thread_id": "chat-1"}],
)
def test_langsmiths_feedback_reaches_its_trace(tmp_path, target):
    call = run(extra={"metadata": {"thread_id": "chat-1"}})
    feedback = {"trace_id": None, "key": "user_score", "score": 0} | target
    [found], _ = read(tmp_path / "t.jsonl", feedback, call, run(id="r3", run_type="chain"))
    assert found.reward == 0


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("is_in_a_column", [False, True])
def test_phoenixs_data_frames(tmp_path, suffix, is_in_a_column):
    root = {"context.trace_id": "t1", "context.span_id": "root", "span_kind": "CHAIN"}
    called = {f"tool_call.function.{name}": value for name, value in FUNCTION.items()}
    reply = {"message.role": "assistant", "message.tool_calls": [called]}
    call = root | {
        "context.span_id": "s1",
        "span_kind": "LLM",
        "parent_id": "root",
        "attributes.llm.tools": [{"tool.json_schema": json.dumps(TOOLS[0])}],
        "attributes.llm.input_messages": [{"message.role": "user", "message.content": "Rain?"}],
        "attributes.llm.output_messages": [reply],
        "attributes.llm.token_count.prompt": 10,
        "attributes.llm.token_count.completion": 2,
    }
    frames = {"spans": [call, root]}
    if is_in_a_column:
        root["eval.correct.score"] = 0
    else:
        note = {"span_id": "root", "annotation_name": "correct", "annotator_kind": "HUMAN"}
        frames["annotations"] = [note | {"result.label": "incorrect"}]
    for name, rows in frames.items():
        path = tmp_path / f"{name}.{suffix}"
        if suffix == "parquet":
            pandas.DataFrame(rows).to_parquet(path)
        else:
            pandas.DataFrame(rows).to_json(path, orient="records", lines=True)
    [found], warnings = read(tmp_path)
    assert meaning(found)[0][1]["tool_calls"][0]["function"]["arguments"] == ARGUMENTS
    assert (found.tools, found.reward, found.usage["prompt_tokens"], warnings) == (TOOLS, 0, 10, [])


JSON_REPLY = '{"message": "Yes.", "sure": true}'
PIECES = [
    {"messageStart": {"role": "assistant"}},
    {"contentBlockDelta": {"delta": {"text": "Y"}, "contentBlockIndex": 0}},
    {"contentBlockDelta": {"delta": {"text": "es."}, "contentBlockIndex": 1}},
    {"messageStop": {"stopReason": "end_turn"}},
]
EVENTS = [
    ASKED | {"event.name": "gen_ai.user.message"},
    {"message": ANSWER, "event.name": "gen_ai.choice"},
]
ENDED = {**ANSWER, "stop_reason": "end_turn"}


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        ([generation([ASKED], JSON_REPLY)], JSON_REPLY),
        ([generation([ASKED], '[{"type": "text", "text": "Yes."}]')], "Yes."),
        ([invocation({"messages": [ASKED]}, PIECES)], "Yes."),
        ([span({"gen_ai.operation.name": "chat", "events": EVENTS})], "Yes."),
        (
            [
                {"custom_id": "1", "params": {"messages": [ASKED]}},
                {"custom_id": "1", "result": {"type": "succeeded", "message": ENDED}},
            ],
            "Yes.",
        ),
    ],
)
def test_the_reply_is_what_the_model_wrote(tmp_path, rows, text):
    [found], _ = read(tmp_path / "t.jsonl", *rows)
    assert found.messages == [ASKED, {**ANSWER, "content": text}]


def test_langfuses_judges_and_failed_spans_are_not_learned(tmp_path):
    judged = generation([ASKED], ANSWER, trace="t2", environment="langfuse-llm-as-a-judge")
    failed = genai(PARTS[:1], PARTS[3], "1", **{"error.type": "Timeout"})
    [found], _ = read(tmp_path / "t.jsonl", judged, failed, generation([ASKED], ANSWER))
    assert found.id == "t1"


def test_a_reply_is_not_learned_after_a_history_that_lacks_its_question(tmp_path):
    rows = [genai(PARTS[:1], PARTS[1], "1"), genai(PARTS[1:3], PARTS[3], "2")]
    rows += [generation([SYSTEM], CALLING), generation([SYSTEM, CALLING, RESULT], ANSWER)]
    [found], [warning] = read(tmp_path / "t.jsonl", *rows)
    assert (found.id, found.replies) == ("t1", [1, 3])
    assert "only the end of its history" in warning
