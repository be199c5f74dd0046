"""The agent that `scheduling.py` serves with `rftkit worker`: one model call, then a wait."""

import asyncio
import functools
import random

import aiohttp

from rftkit import current_rollout, rft_handler

chance = random.Random(0)
session = functools.cache(lambda: aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))


@rft_handler
async def handler(payload):
    rollout = current_rollout()
    seconds = rollout.task["slow"] if chance.random() < 0.05 else rollout.task["usual"]
    waiting = asyncio.create_task(asyncio.sleep(seconds))
    body = {"model": "production", "messages": [{"role": "user", "content": payload["prompt"]}]}
    url = f"{rollout.base_url}/chat/completions"
    async with session().post(url, json=body, headers=rollout.headers) as reply:
        reply.raise_for_status()
        await reply.read()
    await waiting
    return {"reward": chance.random()}
