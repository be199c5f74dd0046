"""Plays a text game, one command for each model call."""

import os

from game import play
from openai import AsyncOpenAI

from rftkit import rft_handler
from rftkit_adapters.openai import wrap_client

RULES = "You are playing a text game. Answer with one command."

url = os.getenv("GAMES_URL", "http://127.0.0.1:8791/v1")
client = wrap_client(AsyncOpenAI(base_url=url, api_key="none"))


@rft_handler
async def player(payload):
    task, commands = payload["instance"], []
    messages = [{"role": "system", "content": RULES}]
    while not (state := play(task, commands)).is_over:
        messages.append({"role": "user", "content": state.text})
        reply = await client.chat.completions.create(model="scripted", messages=messages)
        said = reply.choices[0].message.content or ""
        messages.append({"role": "assistant", "content": said})
        commands.append(said.strip())
    # The game's score would pay a player for holding an object, and never risking a wrong place.
    reward = float(state.score >= 1)
    return {"commands": commands, "reward": reward, "metrics": {"score": state.score}}
