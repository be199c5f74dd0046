"""Answers a word problem by calling a calculator tool, then stating its result."""

import json
import operator
import os
import re

from openai import AsyncOpenAI

from rftkit import current_rollout, rft_handler
from rftkit_adapters.openai import wrap_client

# Outside training this is an ordinary client. Training needs no key and never sends this one.
client = wrap_client(AsyncOpenAI(api_key=os.environ.get("OPENAI_API_KEY", "unset")))

TOOL = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "Add (+), subtract (-), multiply (*) or divide (/) two numbers.",
        "parameters": {
            "type": "object",
            "properties": {"expression": {"type": "string"}},
            "required": ["expression"],
        },
    },
}
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def worked_example(question, expression, result):
    function = {"name": "calculate", "arguments": json.dumps({"expression": expression})}
    call = {"id": f"call_{result}", "type": "function", "function": function}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
        {"role": "assistant", "content": f"The answer is {result}."},
    ]


PREAMBLE = [
    {"role": "system", "content": "Solve each problem with the calculator."},
    *worked_example("A tray holds 6 buns. How many buns are on 14 trays?", "6 * 14", "84"),
    *worked_example("Ada had 52 pins and lost 17. How many are left?", "52 - 17", "35"),
]


def calculate(call):
    """The tool's result as text, or None if the call makes no sense."""
    expression = str(json.loads(call.function.arguments).get("expression"))
    parts = re.fullmatch(r"\s*(\d{1,9})\s*([-+*/])\s*([1-9]\d{0,8})\s*", expression)
    if call.function.name != "calculate" or not parts:
        return None
    return f"{OPERATIONS[parts[2]](int(parts[1]), int(parts[3])):.10g}"


async def ask(messages):
    reply = await client.chat.completions.create(
        model="gpt-4o-mini", messages=messages, tools=[TOOL]
    )
    return reply.choices[0].message


def grade(computed, answer, expected):
    if computed is None:
        return 0.0
    if computed != expected:
        return 0.2
    return 1.0 if re.findall(r"-?\d+(?:\.\d+)?", answer or "")[-1:] == [expected] else 0.6


@rft_handler
async def solve(payload):
    messages = [*PREAMBLE, {"role": "user", "content": payload["prompt"]}]
    message = await ask(messages)
    computed = calculate(message.tool_calls[0]) if message.tool_calls else None
    if computed is not None:
        call = message.tool_calls[0]
        messages += [
            {"role": "assistant", "content": message.content, "tool_calls": [call.model_dump()]},
            {"role": "tool", "tool_call_id": call.id, "content": computed},
        ]
        message = await ask(messages)
    result = {"answer": message.content}
    if rollout := current_rollout():  # None in production
        result["reward"] = grade(computed, message.content, rollout.task["answer"])
    return result
