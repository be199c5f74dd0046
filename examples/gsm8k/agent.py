"""Solves a school word problem, step by step, in one model call."""

import os
import re
from decimal import Decimal

from openai import AsyncOpenAI

from rftkit import current_rollout, rft_handler
from rftkit_adapters.openai import wrap_client

client = wrap_client(AsyncOpenAI(api_key=os.environ.get("OPENAI_API_KEY", "unset")))

INSTRUCTION = "Solve the problem step by step. End with a line of the form: #### <number>"
# GSM8K's own solutions end this way too, so one pattern reads both.
FINAL = re.compile(r"####\s*\$?(-?\d[\d,]*(?:\.\d+)?)")


def final_number(text):
    """The answer given. Listing several gives none."""
    found = {Decimal(each.replace(",", "")) for each in FINAL.findall(text)}
    return found.pop() if len(found) == 1 else None


@rft_handler
async def solve(payload):
    messages = [
        {"role": "system", "content": INSTRUCTION},
        {"role": "user", "content": payload["prompt"]},
    ]
    reply = await client.chat.completions.create(model="gpt-4o-mini", messages=messages)
    answer = final_number(reply.choices[0].message.content or "")
    result = {"answer": None if answer is None else str(answer)}
    if rollout := current_rollout():  # None in production
        right = answer is not None and answer == final_number(rollout.task["answer"])
        # A little for the format, which gives the first steps something to learn from.
        result["reward"] = 1.0 if right else 0.1 * (answer is not None)
    return result
