"""An order-tracking agent for AgentCore. Bedrock serves production, and the policy rollouts."""

import zlib
from copy import deepcopy

from bedrock_agentcore.runtime import BedrockAgentCoreApp
from strands import Agent, tool
from strands.models import BedrockModel
from strands.types.exceptions import MaxTokensReachedException

from rftkit import current_rollout, rft_handler
from rftkit_adapters.strands import wrap_model

STATUSES = ("packed", "shipped", "delayed", "delivered", "cancelled", "returned")


def worked_example(question, order, status):
    call = {"toolUseId": f"example{order}", "name": "track", "input": {"order": order}}
    result = {"toolUseId": call["toolUseId"], "status": "success", "content": [{"text": status}]}
    return [
        {"role": "user", "content": [{"text": question}]},
        {"role": "assistant", "content": [{"toolUse": call}]},
        {"role": "user", "content": [{"toolResult": result}]},
        {"role": "assistant", "content": [{"text": f"It is {status}."}]},
    ]


# With fewer of these, a very small model almost never tries the tool.
EXAMPLE = [
    *worked_example("Where is order 17?", 17, "packed"),
    *worked_example("I need my 2 lamps. Has order 58 left yet?", 58, "shipped"),
    *worked_example("Please check on order 31.", 31, "delayed"),
]

app = BedrockAgentCoreApp()
model = wrap_model(BedrockModel(model_id="us.amazon.nova-lite-v1:0"))


@tool
def track(order: int) -> str:
    """Get an order's status.

    Args:
        order: Its number.
    """
    return status_of(order)


def status_of(order: int) -> str:
    """Stands in for a database."""
    return STATUSES[zlib.crc32(str(order).encode()) % len(STATUSES)]


@app.entrypoint
@rft_handler
async def invoke(payload):
    # An Agent keeps its history, so each request gets its own. The model is shared.
    agent = Agent(model=model, tools=[track], messages=deepcopy(EXAMPLE), callback_handler=None)
    try:
        answer = str(await agent.invoke_async(payload["prompt"], limits={"turns": 2})).strip()
    except MaxTokensReachedException:
        answer = ""
    result = {"answer": answer}
    if rollout := current_rollout():
        result["reward"] = score(agent.messages[len(EXAMPLE) :], answer, rollout.task["order"])
    return result


def score(messages, answer, order):
    """0.2 for calling the tool, 0.6 for the right order, and 1 for passing its status on too."""
    uses = [block["toolUse"] for m in messages for block in m["content"] if "toolUse" in block]
    if not uses or uses[0]["name"] != "track":
        return 0.0
    if uses[0]["input"] != {"order": order}:
        return 0.2
    return 1.0 if [s for s in STATUSES if s in answer.lower()] == [status_of(order)] else 0.6


if __name__ == "__main__":
    app.run()
