"""The agent of a run that has none of its own: one model call, a tool loop or a replay."""

import asyncio
import functools
import ssl
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import openai

from rftkit.chat.messages import parsed_arguments
from rftkit.errors import UsageError
from rftkit.records import Json
from rftkit.sdk.context import current_rollout
from rftkit.sdk.handler import rft_handler
from rftkit.sdk.rollout import Rollout
from rftkit.sources.rows import is_messages
from rftkit.tasks.agents.answers import reward_for
from rftkit.tasks.agents.replay import RECORDED, call_reward, is_for_the_judge, text_reward

if TYPE_CHECKING:
    from rftkit.tasks.agents.toolbox import Toolbox

MAX_TURNS = 8
MAX_CALLS_A_TURN = 8


@rft_handler
async def respond(payload: Json) -> Json:
    """Send the task's system prompt and prompt to the model, and return its reply."""
    rollout, messages = _begin(payload)
    async with await _client(rollout) as client:
        reply = await client.chat.completions.create(model=rollout.model, messages=messages)
    return {"reply": reply.choices[0].message.content or ""}


def with_tools(toolbox: "Toolbox") -> Callable[[Json], Awaitable[Json]]:
    """An agent that runs the model's calls, and rewards its reply if the task has an `answer`."""
    home = asyncio.get_running_loop()  # The connection lives here, and agents have another loop.
    tools: list[Any] = list(toolbox.tools.values())

    async def run(call: Json, position: int) -> Json:
        text = f"Error: make at most {MAX_CALLS_A_TURN} calls at once."
        if position < MAX_CALLS_A_TURN:
            running = toolbox.call(call["function"]["name"], parsed_arguments(call["function"]))
            text = (await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(running, home))).text
        return {"role": "tool", "tool_call_id": call["id"], "content": text}

    @rft_handler
    async def use_tools(payload: Json) -> Json:
        rollout, messages = _begin(payload)
        async with await _client(rollout) as client:
            for turn in range(1, MAX_TURNS + 1):
                reply = await client.chat.completions.create(
                    model=rollout.model, messages=messages, tools=tools
                )
                message = reply.choices[0].message.to_dict()
                calls: Any = message.get("tool_calls")
                if not calls or turn == MAX_TURNS:
                    break
                messages += [message, *[await run(call, n) for n, call in enumerate(calls)]]
        text, answer = (
            "" if calls else str(message.get("content") or ""),
            rollout.task.get("answer"),
        )
        if answer is None or not str(answer).strip():
            return {"reply": text}
        reward = reward_for(text, str(answer))
        # Or a list of guesses would earn the credit for a mention, with nothing looked up.
        return {"reply": text, "reward": reward if turn > 1 else float(reward == 1)}

    return use_tools


def replayer(has_judge: bool) -> Callable[[Json], Awaitable[Json]]:
    """An agent that sends a recorded history and runs nothing. A judge, if any, scores prose."""

    @rft_handler
    async def replay(payload: Json) -> Json:
        rollout, _ = _begin(payload)
        row = rollout.task
        async with await _client(rollout) as client:
            completion = await client.chat.completions.create(
                model=rollout.model,
                messages=row["messages"],
                tools=row["tools"] or openai.omit,
                extra_body=row["options"],
            )
        reply, recorded = completion.choices[0].message.to_dict(), row[RECORDED]
        if has_judge and is_for_the_judge(recorded):
            return {"reply": reply.get("content") or ""}
        name, score = ("call", call_reward) if "tool_calls" in recorded else ("text", text_reward)
        reward = 0.0 if completion.choices[0].finish_reason == "length" else score(reply, recorded)
        return {"reward": reward, "metrics": {f"same_{name}": float(reward == 1)}}

    return replay


def _begin(payload: Json) -> tuple[Rollout, list[Any]]:
    """The current rollout, and the messages that open its conversation."""
    rollout = current_rollout()
    if rollout is None:
        raise UsageError("The built-in agent has no model of its own, so it runs only in training.")
    row = rollout.task
    messages: list[Any] = [{"role": "user", "content": payload["prompt"]}]
    if is_messages(row.get("prompt")):
        messages = list(row["prompt"])
    if row.get("system_prompt") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": row["system_prompt"]}, *messages]
    return rollout, messages


async def _client(rollout: Rollout) -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(
        base_url=rollout.base_url,
        api_key=await rollout.api_key_async(),
        default_headers=rollout.headers,
        http_client=openai.DefaultAsyncHttpxClient(verify=_tls(), trust_env=False),
        # The run decides when a rollout is late and whether to try it again.
        timeout=None,
        max_retries=0,
    )


@functools.cache
def _tls() -> ssl.SSLContext:
    """One TLS context for all clients, as loading certificates is most of a new client's cost."""
    return ssl.create_default_context()
