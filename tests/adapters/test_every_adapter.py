"""What every adapter promises, with one shared client or model."""

import asyncio
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rftkit import carry_rollout, emit_reward, rft_handler, untrained
from rftkit.sdk import endpoints
from tests.adapters.callers import BUILDERS, KEY
from tests.support.fake_job_runtime import SECRET, in_turn

pytestmark = pytest.mark.filterwarnings("ignore:.*(Pydantic|Accessing the .model_)")

ROLLOUTS = 200
# The rest share their code path with one of these, and run at this size only in the full suite.
CROWDED = ("openai_client", "strands_injected_client", "langchain_model", "litellm_functions")


def crowded(also):
    marks = {name: () if name in (*CROWDED, also) else pytest.mark.full for name in BUILDERS}
    cases = [pytest.param(name, marks=mark) for name, mark in marks.items()]
    return pytest.mark.parametrize("callers", cases, indirect=True)


@pytest.fixture(params=BUILDERS)
def callers(request, production):
    production.answer = lambda call: {"content": "from production"}
    return BUILDERS[request.param](production.url)


@pytest.fixture(params=["sync", "async"])
def ask(request, callers):
    return callers[0] if request.param == "sync" else lambda text: asyncio.run(callers[1](text))


def numbered(service, number):
    """Every third rollout sets no temperature, to show whether it inherits another's."""
    params = {"maxTokens": number + 1} | ({"temperature": number / 200} if number % 3 else {})
    return service.payload(f"r{number}", inferenceParams=params)


def assert_no_mix_ups(service, production):
    assert len(service.model_calls) == ROLLOUTS
    for call in service.model_calls:
        number = int(re.search(r'"r(\d+)"', json.dumps(call.body["messages"]))[1])
        assert call.rollout_id == f"r{number}"
        assert call.headers["authorization"] == f"Bearer r{number}.{SECRET}"
        assert call.body["temperature"] == (number / 200 if number % 3 else 0.123)
        assert call.body["max_tokens"] == number + 1
        assert service.reports(call.rollout_id)[-1]["TurnRewards"] == {call.reply_id: number}
    assert production.calls == []


def assert_untouched(call):
    assert KEY in json.dumps(call.headers)
    assert not any(name.startswith("x-amzn") for name in call.headers)
    assert call.body.get("model") == "prod" or call.path.startswith("/model/prod/")
    settings = call.body.get("inferenceConfig", call.body)
    limits = {settings.get(name) for name in ("max_tokens", "max_completion_tokens", "maxTokens")}
    assert (settings["temperature"], limits) == (0.123, {999, None})


@crowded(also="anthropic_client")
async def test_concurrent_tasks_keep_their_own_rollouts(callers, service, production):
    @rft_handler
    async def handler(payload):
        await callers[1](payload["prompt"])
        emit_reward(int(payload["prompt"][1:]))

    await asyncio.gather(*(handler(numbered(service, number)) for number in range(ROLLOUTS)))

    assert_no_mix_ups(service, production)
    assert await callers[1]("later") == "from production"
    assert_untouched(production.calls[0])


@crowded(also="bedrock_converse")
def test_concurrent_threads_keep_their_own_rollouts(callers, service, production):
    all_started = threading.Barrier(ROLLOUTS, timeout=120)

    @rft_handler
    def handler(payload):
        all_started.wait()
        callers[0](payload["prompt"])
        emit_reward(int(payload["prompt"][1:]))

    with ThreadPoolExecutor(ROLLOUTS) as pool:
        list(pool.map(handler, (numbered(service, number) for number in range(ROLLOUTS))))
        assert_no_mix_ups(service, production)
        assert pool.submit(callers[0], "later").result() == "from production"
    assert_untouched(production.calls[0])


def test_no_production_secret_reaches_the_rollout(ask, service, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "production-organisation")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: production-token")

    assert rft_handler(lambda payload: ask("hi"))(service.payload()) == "hello"

    (call,) = service.model_calls
    assert (call.path, call.body["model"]) == ("/v1/chat/completions", "default")
    assert call.headers["x-rftkit-asked-for"].endswith("prod")
    assert "production" not in json.dumps([call.headers, call.body])


def test_untrained_calls_go_to_production(ask, service, production):
    @rft_handler
    def handler(payload):
        with untrained():
            judged = ask("judge")
        return [judged, ask("policy")]

    assert handler(service.payload(inferenceParams={"temperature": 1})) == [
        "from production",
        "hello",
    ]
    assert len(service.model_calls) == 1
    assert_untouched(*production.calls)


def test_a_worker_thread_must_carry_the_rollout(ask, service, production):
    @rft_handler
    def handler(payload):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(carry_rollout(ask), "carried").result() == "hello"
            return pool.submit(ask, "lost").result()

    with endpoints.managed_by(service.url), pytest.raises(Exception, match="carry_rollout"):
        handler(service.payload())

    assert production.calls == []
    assert "carry_rollout" in service.reports()[0]["Error"]


@pytest.mark.parametrize("callers", ["langchain_http_clients", "anthropic_client"], indirect=True)
def test_a_retry_is_marked_as_one(ask, service):
    service.fault = in_turn((500, "Lost", {"retry-after-ms": "1"}))

    rft_handler(lambda payload: ask("hi"))(service.payload())

    assert [call.headers["x-stainless-retry-count"] for call in service.model_calls] == ["0", "1"]


def test_a_closed_rollout_is_skipped(ask, service):
    service.status["r1"] = "failed"

    result = rft_handler(lambda payload: ask("hi"))(service.payload())

    assert result["status"] == "skipped"
    assert service.reports() == []


def test_sagemaker_gets_a_token_that_is_signed_again_on_403(ask, sagemaker, monkeypatch):
    refuse_once = in_turn((403, "Authentication failed"))

    def fault(call):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "rotated")
        return refuse_once(call)

    sagemaker.fault = fault

    assert rft_handler(lambda payload: ask("hi"))(sagemaker.payload()) == "hello"

    first, second = (call.headers["authorization"] for call in sagemaker.model_calls)
    assert first != second
    assert second.startswith("Bearer sagemaker-api-key-")
