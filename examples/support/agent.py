"""A Strands support agent whose tools are on an MCP server, with a scripted customer."""

import asyncio
import atexit
import os
import sys
import uuid
from pathlib import Path

from mcp import StdioServerParameters, stdio_client
from strands import Agent
from strands.models.openai import OpenAIModel
from strands.tools.mcp import MCPClient
from strands.tools.tools import PythonAgentTool
from strands.types.exceptions import MaxTokensReachedException

from rftkit import capture_id, current_rollout, rft_handler
from rftkit_adapters.strands import wrap_model

POLICY = (
    "You work at a shop's order desk. Ask for the order number if you lack it, and look the order "
    "up. If the customer no longer wants it, cancel it when packed and refund it when delivered. "
    "If they want it sent elsewhere, redirect it when packed. Escalate everything else."
)

production = {"base_url": os.getenv("SUPPORT_URL", "http://127.0.0.1:8790/v1"), "api_key": "none"}
model = wrap_model(OpenAIModel(client_args=production, model_id="scripted"))

server = StdioServerParameters(
    command=sys.executable, args=[str(Path(__file__).parent / "server.py")]
)
desk = MCPClient(lambda: stdio_client(server)).start()
atexit.register(desk.stop, None, None, None)
TOOLS = desk.list_tools_sync()


def tools_for(case):
    async def call(use, **_):
        arguments = use["toolUseId"], use["name"], use["input"]
        return await desk.call_tool_async(*arguments, meta={"case": case})

    return [PythonAgentTool(tool.tool_name, tool.tool_spec, call) for tool in TOOLS]


def customer(answer, order):
    """Scripted: gives the order's number when asked for it, and otherwise hangs up."""
    return f"It is {order}." if "?" in answer and "number" in answer.lower() else None


@rft_handler
async def support(payload):
    case = uuid.uuid4().hex
    agent = Agent(model=model, tools=tools_for(case), system_prompt=POLICY, callback_handler=None)
    try:
        answer = str(await agent.invoke_async(payload["prompt"], limits={"turns": 3}))
        if reply := customer(answer, payload["instance"]["order"]):
            answer = str(await agent.invoke_async(reply, limits={"turns": 3}))
    except MaxTokensReachedException:
        answer = ""
    changes = await asyncio.to_thread(desk.read_resource_sync, f"changes://{case}")
    result = {"answer": answer.strip(), "changes": changes.contents[0].text, "id": capture_id()}
    if rollout := current_rollout():
        # The end state alone is scored: the one right change, and no other.
        result["reward"] = float(result["changes"] == rollout.task["expected"])
    return result
