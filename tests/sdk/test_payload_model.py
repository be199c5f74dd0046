"""A handler that takes a pydantic model gets one in a rollout too."""

import pytest
from pydantic import BaseModel, Field

from rftkit import RolloutRequest, rft_handler
from rftkit.errors import UsageError
from rftkit.training.run import run
from tests.support.training import ask, config_for


class Ask(BaseModel):
    question: str = Field(alias="userQuestion")
    tier: int = 0
    metadata: dict | None = None


class Whole(BaseModel):
    prompt: str
    metadata: dict


def received(annotation, payload):
    """What a handler whose parameter has this annotation is given."""

    def handler(body):
        given.append(body)
        return 1

    given, handler.__annotations__ = [], {"body": annotation}
    rft_handler(handler)(body=payload)
    return given[0]


@pytest.mark.parametrize("annotation", [Ask, Ask | None, "Ask"])
@pytest.mark.parametrize("key", ["question", "userQuestion"])
def test_it_is_built_from_the_tasks_row(service, annotation, key):
    row = {key: "Where?", "tier": "2", "answer": "Leeds"}
    body = received(annotation, service.payload(instance=row))
    assert body == Ask(userQuestion="Where?", tier=2)
    assert service.rewards == {"r1": [[1.0]]}


@pytest.mark.parametrize("model", [Whole, RolloutRequest])
def test_a_model_of_the_whole_payload_gets_its_metadata(service, model):
    payload = service.payload(prompt="Where?", instance={"answer": "Leeds"})
    assert received(model, payload) == model.model_validate(payload)


@pytest.mark.parametrize("annotation", [dict, dict[str, object], Ask | dict, "NotImported"])
def test_any_other_handler_gets_the_dict(service, annotation):
    payload = service.payload(instance={"question": "Where?"})
    assert received(annotation, payload) is payload


def test_a_production_call_is_left_alone():
    assert received(Ask, {"question": "Where?"}) == {"question": "Where?"}


def test_a_row_that_does_not_fit_is_explained_and_earns_nothing(service):
    with pytest.raises(UsageError, match=r"does not make a Ask.*userQuestion: Field required"):
        received(Ask, service.payload(instance={"tier": 1}))
    assert not service.rewards


async def test_such_a_handler_trains(tmp_path, vllm, backend):
    class Ticket(BaseModel):
        prompt: str

    @rft_handler
    async def triage(body: Ticket):
        await ask(body.prompt)
        return {"reward": len(vllm.requests) % 2}

    summary = await run(config_for(tmp_path, "a"), tmp_path / "run", backend, triage)
    assert not summary.steps[0].failures
    assert {request["messages"][-1]["content"] for request in vllm.requests} == {"a"}
