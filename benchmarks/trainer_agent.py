"""The agent that trainer.py trains."""

from openai import AsyncOpenAI
from trainer_work import reward

from rftkit import rft_handler
from rftkit_adapters.openai import wrap_client

client = wrap_client(AsyncOpenAI(api_key="unused"))


@rft_handler
async def respond(payload):
    messages = payload["instance"]["prompt"]
    reply = await client.chat.completions.create(model="policy", messages=messages)
    return {"reward": reward(reply.choices[0].message.content)}
